include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)

function(instep_add_test name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O1)
  add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:${name}>)
endfunction()

set(concurrent algorithm_test.cpp control_channel_test.cpp control_plane_test.cpp queue_test.cpp
  peer_monitor_test.cpp)
instep_add_test(plain_test instep_plain ${concurrent}
  header_test.cpp diagnose_test.cpp kernels_test.cpp manifest_test.cpp plan_test.cpp segment_test.cpp
  text_test.cpp block_cache_test.cpp)
instep_add_test(core_test instep_core c10d_transport_test.cpp device_calls_test.cpp device_test.cpp)

# Older sanitizer runtimes cannot start under the address randomisation of newer kernels.
execute_process(COMMAND setarch -R true RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
if(NOT refused)
  set(launcher setarch -R)
endif()
instep_add_plain_library(instep_tsan -fsanitize=thread -g1)
instep_add_test(thread_sanitizer_test instep_tsan ${concurrent})
instep_add_plain_library(instep_asan -fsanitize=address,undefined -fno-sanitize-recover=all -g1)
instep_add_test(address_sanitizer_test instep_asan ${concurrent} kernels_test.cpp segment_test.cpp)

instep_add_test(cuda_on_cpu_test instep_asan cuda_on_cpu_test.cpp)
target_include_directories(cuda_on_cpu_test PRIVATE ../simulator/cuda)
target_link_libraries(cuda_on_cpu_test PRIVATE torch::core)

# The reducer under each sanitizer. torch's headers take most of the time, so its sources are one
# unoptimised file, and those that need c10d's or RPC's headers are left out.
get_target_property(reducer_sources instep_core SOURCES)
list(FILTER reducer_sources EXCLUDE REGEX "backend/|c10d_group|gloo_|_store|dist_autograd")
list(TRANSFORM reducer_sources PREPEND "${PROJECT_SOURCE_DIR}/")
foreach(sanitizer IN ITEMS tsan asan)
  set(name reducer_${sanitizer}_test)
  instep_add_test(${name} instep_${sanitizer} ${reducer_sources} reducer_test.cpp)
  target_link_libraries(${name} PRIVATE instep_device torch::core ${CMAKE_DL_LIBS})
  # ThreadSanitizer ignores a fence in torch's reference counts, and GCC says so.
  target_compile_options(${name} PRIVATE -O0
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage;-Wno-tsan>")
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endforeach()
