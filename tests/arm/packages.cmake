# Answers find_package for what the Arm libraries do not hold.

set(INSTALL_GTEST OFF)
add_subdirectory(${ONNXD_CACHE}/googletest googletest EXCLUDE_FROM_ALL SYSTEM)

# Only the layers above the kernels link these, and those are not built.
foreach(library ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf TBB::tbb re2::re2
        utf8proc::utf8proc)
  add_library(${library} INTERFACE IMPORTED)
endforeach()

foreach(package GTest ONNX Protobuf TBB re2 utf8proc)
  file(TOUCH ${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/${package}Config.cmake)
endforeach()
