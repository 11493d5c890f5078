Python_add_library(_simulator MODULE WITH_SOABI
  allocator.cpp backend.cpp device.cpp findings.cpp kernels.cpp module.cpp operators.cpp
  streams.cpp timeline.cpp)
target_include_directories(_simulator PRIVATE cuda)
target_link_libraries(_simulator PRIVATE torch::core Threads::Threads)
target_compile_options(_simulator PRIVATE -O1 $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
set_target_properties(_simulator PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0)
