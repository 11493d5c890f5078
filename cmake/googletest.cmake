# Defines GTest::gtest_main and GTest::gmock: from the system if they are installed, or else built
# from the distribution's source package, which needs no root, or else from the project's own.
find_package(GTest CONFIG QUIET)
if(TARGET GTest::gmock)
  return()
endif()

set(scratch "${PROJECT_BINARY_DIR}/googletest")
set(unpacked "${scratch}/usr/src/googletest")
find_program(APT_GET apt-get)
if(APT_GET AND NOT EXISTS "${unpacked}")
  file(MAKE_DIRECTORY "${scratch}/lists/partial")
  set(apt "apt-get -qq -o Dir::State::Lists=\"$PWD/lists\" -o Dir::Cache=\"$PWD\"")
  execute_process(
    COMMAND sh -c "${apt} update; ${apt} download googletest && dpkg -x googletest_*.deb ."
    WORKING_DIRECTORY "${scratch}" OUTPUT_QUIET ERROR_QUIET)
endif()

include(FetchContent)
if(EXISTS "${unpacked}")
  set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST "${unpacked}")
endif()
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.14.0 GIT_SHALLOW ON SYSTEM)
set(INSTALL_GTEST OFF)
block()
  set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
  set(CMAKE_CXX_FLAGS_RELEASE -O0)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
  FetchContent_MakeAvailable(googletest)
endblock()
