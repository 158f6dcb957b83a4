find_package(GTest CONFIG REQUIRED)

# Tests are compiled far more often than they are waited for.
if(NOT ONNXD_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1")
endif()

onnxd_header_set(test_headers HEADERS gmock/gmock.h gtest/gtest.h LIBRARIES GTest::gmock)

# onnxd_tests(<folder> <libraries>...) makes a program of each *_test.cc in the folder, named after
# its file.
function(onnxd_tests folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cc)
  foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
    target_link_libraries(${name} PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
    target_precompile_headers(${name} REUSE_FROM test_headers)
    add_test(NAME ${name} COMMAND ${name})
  endforeach()
endfunction()

onnxd_tests(engine/base onnxd_base)
onnxd_tests(engine/tensor onnxd_tensor)
onnxd_tests(engine/weights onnxd_kernels)
onnxd_tests(engine/kernels onnxd_kernels)
onnxd_tests(engine/runtime onnxd_engine)
if(ONNXD_BUILD_SERVER)
  onnxd_tests(server/api onnxd_api)
  onnxd_tests(server/scheduler onnxd_scheduler)
  onnxd_tests(server/servables/generation onnxd_servables)
  onnxd_tests(server/servables/graph onnxd_servables)

  # The tests of storage faults preload this into the server.
  add_library(onnxd_failing_files MODULE support/failing_files.cc)
  set_target_properties(onnxd_failing_files PROPERTIES CXX_VISIBILITY_PRESET default
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(onnxd_failing_files PRIVATE ${CMAKE_DL_LIBS})

  # The tokenizers, templates and sampler, for the tests that are written in Python.
  foreach(driver tokenizer_driver generation_driver)
    add_executable(${driver} support/${driver}.cc)
    set_target_properties(${driver} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
    target_link_libraries(${driver} PRIVATE onnxd_processors)
  endforeach()

  add_executable(load_generator EXCLUDE_FROM_ALL benchmarks/serving/load_generator.cc)
  target_link_libraries(load_generator PRIVATE gRPC::grpc++)
endif()

add_library(hide_avx512 MODULE EXCLUDE_FROM_ALL benchmarks/engine/hide_avx512.cc)
set_target_properties(hide_avx512 PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_subdirectory(fuzz)
if(TARGET onnxd_python)
  include(support/bindings.cmake)
endif()
