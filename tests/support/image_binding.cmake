# The image and audio processors for the tests that are written in Python.
if(ONNXD_BUILD_SERVER)
  # It takes the layers' archives and not their targets, which bring jemalloc. That cannot be loaded
  # into a process that is already running.
  set(layers onnxd_processors onnxd_common)
  add_library(onnxd_test_images MODULE ${CMAKE_CURRENT_LIST_DIR}/image_binding.cc
              ${CMAKE_CURRENT_LIST_DIR}/audio_binding.cc)
  add_dependencies(onnxd_test_images ${layers})
  list(TRANSFORM layers REPLACE "(.+)" "$<TARGET_FILE:\\1>")
  get_target_property(libraries onnxd_processors LINK_LIBRARIES)
  list(REMOVE_ITEM libraries onnxd_common)
  target_link_libraries(onnxd_test_images PRIVATE ${layers} ${libraries} simdjson::simdjson)
  target_link_options(onnxd_test_images PRIVATE LINKER:--no-undefined,--gc-sections)
endif()
