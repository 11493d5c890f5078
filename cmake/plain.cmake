# The part of the core that needs no torch. It is a function so that the tests can build it again
# under a sanitizer; further arguments are options for both the compiler and the linker.
function(instep_add_plain_library name)
  set(src "${PROJECT_SOURCE_DIR}/csrc")
  add_library(${name} STATIC
    ${src}/base/digest.cpp
    ${src}/base/logger.cpp
    ${src}/base/text.cpp
    ${src}/memory/block_cache.cpp
    ${src}/kernels/dispatch.cpp
    ${src}/plan/arrivals.cpp
    ${src}/plan/assign.cpp
    ${src}/plan/plan.cpp
    ${src}/transport/control_channel.cpp
    ${src}/transport/weights.cpp
    ${src}/transport/hierarchical/bruck_control.cpp
    ${src}/transport/hierarchical/hierarchical_algorithm.cpp
    ${src}/transport/hierarchical/hierarchical_control.cpp
    ${src}/transport/shm/collective_op.cpp
    ${src}/transport/shm/executor.cpp
    ${src}/transport/shm/futex_event.cpp
    ${src}/transport/shm/segment.cpp
    ${src}/transport/shm/shm_algorithm.cpp
    ${src}/transport/shm/shm_control.cpp
    ${src}/transport/shm/shm_peer_channel.cpp
    ${src}/monitor/diagnose.cpp
    ${src}/monitor/peer_monitor.cpp
    ${src}/monitor/process.cpp
    ${src}/monitor/watchdog.cpp
    ${src}/model/manifest.cpp
    ${src}/comm/header.cpp
    ${src}/reducer/stats.cpp
    ${src}/backend/queue.cpp)
  target_link_libraries(${name} PUBLIC Threads::Threads)
  target_compile_options(${name} PUBLIC ${ARGN})
  target_link_options(${name} PUBLIC ${ARGN})

  set(levels Portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND levels Avx2 Avx512)
  endif()
  set(flags_Avx2 -mavx2 -mf16c)
  set(flags_Avx512 -mavx512f -mavx512bw)
  foreach(level IN LISTS levels)
    string(TOLOWER ${level} label)
    add_library(${name}_${label} OBJECT ${src}/kernels/lanes.cpp)
    target_compile_definitions(${name}_${label} PRIVATE
      INSTEP_LEVEL_SYMBOL=k${level}Kernels INSTEP_LEVEL_NAME="${label}")
    # A fused multiply-add would round differently from level to level.
    target_compile_options(${name}_${label} PRIVATE -O3 -ffp-contract=off ${flags_${level}} ${ARGN})
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${name}_${label}>)
  endforeach()
endfunction()
