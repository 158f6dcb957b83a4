# Answers find_package for what the Arm libraries do not hold.

set(INSTALL_GTEST OFF)
add_subdirectory(${ONNXD_CACHE}/googletest googletest EXCLUDE_FROM_ALL SYSTEM)

# Only layers that the kernels do not need link these, and those are not built.
foreach(library ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf TBB::tbb re2::re2
        utf8proc::utf8proc JPEG::JPEG PNG::PNG WebPDecoder::WebPDecoder ZLIB::ZLIB)
  add_library(${library} INTERFACE IMPORTED)
endforeach()

foreach(package GTest ONNX Protobuf TBB re2 utf8proc JPEG PNG WebPDecoder ZLIB)
  file(TOUCH ${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/${package}Config.cmake)
endforeach()
