# Compiles each folder of csrc/ as one file. Most of a file's time goes to torch's headers, so a
# whole build is several times quicker, and a small change slower. Installs and CI build this way.
# It needs private names to be unique within a folder.
foreach(target IN ITEMS instep_plain instep_core _C)
  # Relative paths let a compiler cache recognise the files of another temporary folder.
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  # GCC takes an included source file for a header, where anonymous namespaces are a mistake.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    if(source MATCHES "csrc/([^/]+)/[^/]+\\.cpp$")
      set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
    endif()
  endforeach()
endforeach()
