# What the tests that are written in Python need beyond the package.

# These go into onnxd._engine, as `testing`, since a process can hold only one copy of the engine.
target_sources(onnxd_python PRIVATE ${CMAKE_CURRENT_LIST_DIR}/engine_binding.cc
               ${CMAKE_CURRENT_LIST_DIR}/decoder_binding.cc)
add_custom_target(onnxd_test_engine DEPENDS onnxd_python)

if(ONNXD_BUILD_SERVER)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  onnxd_python_module(onnxd_test_images ${CMAKE_CURRENT_LIST_DIR}/media_binding.cc)
  set_target_properties(onnxd_test_images PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
  # It takes the layers' archives and not their targets, which bring jemalloc. That cannot be loaded
  # into a process that is already running.
  set(layers onnxd_processors onnxd_common)
  add_dependencies(onnxd_test_images ${layers})
  list(TRANSFORM layers REPLACE "(.+)" "$<TARGET_FILE:\\1>")
  get_target_property(libraries onnxd_processors LINK_LIBRARIES)
  list(REMOVE_ITEM libraries onnxd_common)
  target_link_libraries(onnxd_test_images PRIVATE ${layers} ${libraries} simdjson::simdjson)
  target_link_options(onnxd_test_images PRIVATE LINKER:--gc-sections)
endif()
