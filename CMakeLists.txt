cmake_minimum_required(VERSION 3.25)
project(onnxd VERSION 0.1.0 LANGUAGES CXX)

option(ONNXD_BUILD_SERVER "Build the onnxd program as well as the engine" ON)
option(ONNXD_BUILD_TESTS "Build the tests and benchmarks" ON)
set(ONNXD_SANITIZE "" CACHE STRING "Empty, address (which brings undefined too) or thread")

include(cmake/build_settings.cmake)

add_subdirectory(engine)
if(ONNXD_BUILD_SERVER AND EXISTS ${PROJECT_SOURCE_DIR}/server/CMakeLists.txt)
  add_subdirectory(server)
endif()
include(cmake/install.cmake)
if(ONNXD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
