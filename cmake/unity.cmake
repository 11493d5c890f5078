# Compiles csrc/ as a few large files. Most of a file's time goes to torch's headers, so a whole
# build is several times quicker, and a small change slower. Installs and CI build this way. Each
# top folder is one file, but those from autograd/ to observers/ share one. Private names must be
# unique within a file.
foreach(target IN ITEMS instep_plain instep_core _C)
  # Relative paths let a compiler cache recognise the files of another temporary folder.
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  # GCC takes an included source file for a header, where anonymous namespaces are a mistake.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    if(source MATCHES "csrc/([^/]+)/.+\\.cpp$")
      string(REGEX REPLACE "^(autograd|model|comm|reductions|observers)$" reducer group ${CMAKE_MATCH_1})
      set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endforeach()
