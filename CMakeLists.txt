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
  csrc/memory/cpu_allocator.cpp
  csrc/plan/tensors.cpp
  csrc/transport/transport.cpp
  csrc/transport/c10d/c10d_control.cpp
  csrc/transport/c10d/c10d_group.cpp
  csrc/transport/c10d/c10d_transport.cpp
  csrc/transport/c10d/deadline_store.cpp
  csrc/transport/c10d/device_calls.cpp
  csrc/transport/c10d/device_transport.cpp
  csrc/transport/c10d/gloo_peer_channel.cpp
  csrc/transport/c10d/gloo_control.cpp
  csrc/transport/c10d/polling_store.cpp
  csrc/transport/device/device_ops.cpp
  csrc/transport/device/packing.cpp
  csrc/transport/device/streams.cpp
  csrc/transport/shm/host_transport.cpp
  csrc/transport/shm/tensor_spans.cpp
  csrc/autograd/backward_call.cpp
  csrc/autograd/engine.cpp
  csrc/autograd/synced_calls.cpp
  csrc/model/grad_shard.cpp
  csrc/model/replica.cpp
  csrc/comm/broadcast.cpp
  csrc/comm/collective_counts.cpp
  csrc/comm/communicator.cpp
  csrc/comm/sparse.cpp
  csrc/comm/topology.cpp
  csrc/reducer/agreement.cpp
  csrc/reducer/earlier_means.cpp
  csrc/reducer/end_round.cpp
  csrc/reducer/gradient_averager.cpp
  csrc/reducer/order_guard.cpp
  csrc/reducer/pending_buffers.cpp
  csrc/reducer/planner.cpp
  csrc/reducer/reducer.cpp
  csrc/reducer/reducer_backward.cpp
  csrc/reducer/step.cpp
  csrc/reducer/step_driver.cpp
  csrc/reductions/all_reduce.cpp
  csrc/reductions/comm_hook.cpp
  csrc/reductions/flat_buckets.cpp
  csrc/reductions/reduce_scatter.cpp
  csrc/observers/device_checksum.cpp
  csrc/observers/dist_autograd.cpp
  csrc/observers/distances.cpp
  csrc/observers/drift.cpp
  csrc/observers/sketch.cpp
  csrc/observers/straggler.cpp
  csrc/observers/non_finite.cpp
  csrc/observers/second_order.cpp
  csrc/backend/arguments.cpp
  csrc/backend/backend.cpp
  csrc/backend/call_signature.cpp
  csrc/backend/collectives.cpp)
target_link_libraries(instep_core PUBLIC instep_plain instep_device torch::core ${CMAKE_DL_LIBS})

Python_add_library(_C MODULE WITH_SOABI
  csrc/bindings/c10d.cpp
  csrc/bindings/engine.cpp
  csrc/bindings/module.cpp
  csrc/bindings/optimizer.cpp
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
