# Defines TORCH_VERSION, TORCH_VARIANT, TORCH_CUDA_VERSION and TORCH_CUDA_ARCHITECTURES (0 without
# CUDA), and the targets torch::core and torch::python.
#
# find_package(Torch) fails with a CUDA wheel unless a whole toolkit is installed, so this asks
# Python. pybind11 comes from torch's own headers: no other copy can convert torch's classes.
set(torch_facts "${INSTEP_TORCH}")
if(NOT torch_facts)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/python/instep/_binary/describe_torch.py"
    OUTPUT_VARIABLE torch_facts
    COMMAND_ERROR_IS_FATAL ANY)
endif()
list(POP_FRONT torch_facts TORCH_VERSION torch_root torch_abi TORCH_CUDA_VERSION
  TORCH_CUDA_ARCHITECTURES TORCH_VARIANT)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "instep needs torch 2.11 or later, and found ${TORCH_VERSION}.")
endif()
message(STATUS "Building for torch ${TORCH_VERSION} in ${torch_root}")

add_library(torch::core INTERFACE IMPORTED)
target_include_directories(torch::core INTERFACE
  "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")
# Naming the version on the command line rebuilds everything when torch is replaced.
target_compile_definitions(torch::core INTERFACE
  _GLIBCXX_USE_CXX11_ABI=${torch_abi} INSTEP_TORCH_VERSION="${TORCH_VERSION}")
target_link_libraries(torch::core INTERFACE
  "${torch_root}/lib/libtorch_cpu.so" "${torch_root}/lib/libc10.so")

add_library(torch::python INTERFACE IMPORTED)
target_link_libraries(torch::python INTERFACE "${torch_root}/lib/libtorch_python.so")
