# A project outside onnxd's own build that uses the installed engine.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(onnxd 0.1 CONFIG REQUIRED)
add_executable(name_digit name_digit.cc)
target_link_libraries(name_digit PRIVATE onnxd::engine)
