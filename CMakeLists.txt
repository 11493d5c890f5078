cmake_minimum_required(VERSION 3.25)
project(instep LANGUAGES CXX)

option(INSTEP_TESTS "Build the C++ tests" OFF)
option(INSTEP_SIMULATOR "Build the simulated accelerator, even without the C++ tests" OFF)
option(INSTEP_UNITY "Compile each folder as one file" OFF)
option(INSTEP_WARNINGS_ARE_ERRORS "Fail on compiler warnings" OFF)
set(INSTEP_OUTPUT_DIR "${PROJECT_SOURCE_DIR}/python/instep" CACHE PATH "Where the module goes")
set(INSTEP_TORCH "" CACHE STRING "The output of describe_torch.py; asked for if empty")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${INSTEP_WARNINGS_ARE_ERRORS})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
include_directories(csrc)

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/torch.cmake)
include(cmake/cuda.cmake)
include(cmake/plain.cmake)

instep_add_plain_library(instep_plain)

# The rest of the core. It needs torch's C++ libraries, but not Python.
add_library(instep_core STATIC
  csrc/plan/tensors.cpp
  csrc/transport/accelerator.cpp
  csrc/transport/c10d_group.cpp
  csrc/transport/c10d_mailbox.cpp
  csrc/transport/c10d_transport.cpp
  csrc/transport/device_transport.cpp
  csrc/transport/engine_transport.cpp
  csrc/transport/finite_check.cpp
  csrc/transport/future_wait.cpp
  csrc/transport/gloo_courier.cpp
  csrc/transport/loads.cpp
  csrc/transport/packing.cpp
  csrc/transport/router.cpp
  csrc/transport/streams.cpp
  csrc/transport/transport.cpp
  csrc/transport/wiring.cpp
  csrc/verify/verify.cpp
  csrc/reducer/agreement.cpp
  csrc/reducer/autograd.cpp
  csrc/reducer/backlog.cpp
  csrc/reducer/backward_call.cpp
  csrc/reducer/broadcast.cpp
  csrc/reducer/channel.cpp
  csrc/reducer/collective_counts.cpp
  csrc/reducer/context.cpp
  csrc/reducer/device_checksum.cpp
  csrc/reducer/flat_buckets.cpp
  csrc/reducer/health.cpp
  csrc/reducer/hook_destination.cpp
  csrc/reducer/mean_destination.cpp
  csrc/reducer/means.cpp
  csrc/reducer/optimizer_line.cpp
  csrc/reducer/pending_buffers.cpp
  csrc/reducer/planner.cpp
  csrc/reducer/reducer.cpp
  csrc/reducer/reducer_backward.cpp
  csrc/reducer/reducer_collectives.cpp
  csrc/reducer/replica.cpp
  csrc/reducer/second_order.cpp
  csrc/reducer/shard.cpp
  csrc/reducer/sparse.cpp
  csrc/reducer/step.cpp
  csrc/reducer/step_ending.cpp
  csrc/reducer/synced_calls.cpp
  csrc/backend/arguments.cpp
  csrc/backend/backend.cpp
  csrc/backend/call.cpp
  csrc/backend/line.cpp
  csrc/backend/moves.cpp)
target_link_libraries(instep_core PUBLIC instep_plain instep_device torch::core ${CMAKE_DL_LIBS})

Python_add_library(_C MODULE WITH_SOABI
  csrc/bindings/c10d.cpp
  csrc/bindings/engine.cpp
  csrc/bindings/module.cpp
  csrc/bindings/network.cpp
  csrc/bindings/reducer.cpp
  csrc/bindings/walks.cpp)
target_link_libraries(_C PRIVATE instep_core torch::python)
# The package imports torch first, so the module needs no path to the build machine's.
set_target_properties(_C PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${INSTEP_OUTPUT_DIR}"
  SKIP_BUILD_RPATH ON)
file(WRITE "${PROJECT_BINARY_DIR}/_built_for.txt" "${TORCH_VERSION}\n${TORCH_VARIANT}\n")
add_custom_command(TARGET _C POST_BUILD COMMAND
  "${CMAKE_COMMAND}" -E copy "${PROJECT_BINARY_DIR}/_built_for.txt" "${INSTEP_OUTPUT_DIR}")

if(INSTEP_UNITY)
  include(cmake/unity.cmake)
endif()

if(INSTEP_TESTS OR INSTEP_SIMULATOR)
  add_subdirectory(tests/simulator)
endif()
if(INSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
