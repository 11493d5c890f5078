# The part of the core that needs no torch. It is a function so that the tests can build it again
# under a sanitizer; further arguments are options for both the compiler and the linker.
function(instep_add_plain_library name)
  set(src "${PROJECT_SOURCE_DIR}/csrc")
  add_library(${name} STATIC
    ${src}/log/logger.cpp
    ${src}/log/text.cpp
    ${src}/plan/arrivals.cpp
    ${src}/plan/assign.cpp
    ${src}/plan/plan.cpp
    ${src}/kernels/digest.cpp
    ${src}/kernels/dispatch.cpp
    ${src}/transport/bell.cpp
    ${src}/transport/driver.cpp
    ${src}/transport/exchange.cpp
    ${src}/transport/mailbox.cpp
    ${src}/transport/relayed_mailbox.cpp
    ${src}/transport/ring.cpp
    ${src}/transport/segment.cpp
    ${src}/transport/shares.cpp
    ${src}/transport/shm_mailbox.cpp
    ${src}/transport/two_level.cpp
    ${src}/verify/manifest.cpp
    ${src}/watch/breakdown.cpp
    ${src}/watch/judge.cpp
    ${src}/watch/process.cpp
    ${src}/watch/vigil.cpp
    ${src}/watch/watcher.cpp
    ${src}/reducer/header.cpp
    ${src}/reducer/interleaving.cpp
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
