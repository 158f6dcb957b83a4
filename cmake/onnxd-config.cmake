# Read by find_package(onnxd). Link the target onnxd::engine and include "engine/model.h".
include(CMakeFindDependencyMacro)
foreach(dependency absl utf8_range Protobuf ONNX TBB hwy re2 utf8proc)
  find_dependency(${dependency} CONFIG)
endforeach()
list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
foreach(dependency ZLIB JPEG PNG WebPDecoder)
  find_dependency(${dependency})
endforeach()
list(POP_BACK CMAKE_MODULE_PATH)

include(${CMAKE_CURRENT_LIST_DIR}/onnxd-targets.cmake)
set_property(TARGET onnxd::engine APPEND PROPERTY INTERFACE_COMPILE_FEATURES cxx_std_20)
# Prebuilt Abseil links only with NDEBUG, in every build type.
set_property(TARGET onnxd::engine APPEND PROPERTY INTERFACE_COMPILE_DEFINITIONS NDEBUG)
