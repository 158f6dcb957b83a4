find_package(absl CONFIG REQUIRED GLOBAL)
find_package(utf8_range CONFIG REQUIRED GLOBAL)
find_package(Protobuf CONFIG REQUIRED GLOBAL)
find_package(ONNX CONFIG REQUIRED GLOBAL)
find_package(TBB CONFIG REQUIRED GLOBAL)
find_package(hwy CONFIG REQUIRED GLOBAL)
find_package(re2 CONFIG REQUIRED GLOBAL)
find_package(utf8proc CONFIG REQUIRED GLOBAL)
list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
foreach(package ZLIB JPEG PNG WebPDecoder)
  find_package(${package} REQUIRED GLOBAL)
endforeach()

onnxd_header_set(common_headers)
onnxd_header_set(kernel_headers)
onnxd_header_set(onnx_headers HEADERS onnx/defs/schema.h LIBRARIES ONNX::onnx ONNX::onnx_proto
                 protobuf::libprotobuf)

set(HEADER_SET common_headers)
onnxd_layer(base absl::status absl::statusor absl::str_format absl::strings absl::function_ref
            absl::inlined_vector absl::flat_hash_map absl::flat_hash_set absl::synchronization
            utf8_range::utf8_validity)
onnxd_layer(tensor onnxd_base)
onnxd_layer(graph onnxd_tensor)
onnxd_layer(codecs onnxd_graph)
target_link_libraries(onnxd_codecs PRIVATE JPEG::JPEG PNG::PNG WebPDecoder::WebPDecoder ZLIB::ZLIB)
# The server's image processors link the codecs, and resample with a kernel.
target_link_libraries(onnxd_codecs INTERFACE $<LINK_ONLY:onnxd_kernels>)
onnxd_layer(weights onnxd_tensor absl::hash absl::synchronization)
set(HEADER_SET kernel_headers)
onnxd_layer(kernels onnxd_weights hwy::hwy)
set(HEADER_SET common_headers)
onnxd_layer(ops onnxd_graph onnxd_codecs onnxd_kernels re2::re2)
target_link_libraries(onnxd_ops PRIVATE utf8proc::utf8proc)
onnxd_layer(rewrite onnxd_ops)
onnxd_layer(runtime onnxd_rewrite TBB::tbb)
set(HEADER_SET onnx_headers)
onnxd_layer(import onnxd_runtime)
target_link_libraries(onnxd_import PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)

file(GLOB face CONFIGURE_DEPENDS *.cc *.h)
add_library(onnxd_engine STATIC ${face})
set_target_properties(onnxd_engine PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(onnxd_engine PUBLIC onnxd_import)
target_precompile_headers(onnxd_engine REUSE_FROM common_headers)

# Each SIMD target compiles every kernel again, so only those that gain something are kept: the
# baseline, AVX2 and AVX-512 on x86, and NEON on Arm.
set(unused_targets HWY_SSSE3 HWY_SSE4 HWY_AVX3_DL HWY_AVX3_ZEN4 HWY_AVX3_SPR HWY_AVX10_2
                   HWY_ALL_SVE HWY_NEON_BF16)
list(JOIN unused_targets "|" unused_targets)
target_compile_definitions(onnxd_kernels PUBLIC "HWY_DISABLED_TARGETS=(${unused_targets})")
if(NOT ONNXD_SANITIZE)
  # GCC silently takes the optimization level of a file from its precompiled header.
  target_compile_options(kernel_headers PRIVATE -O3)
  target_compile_options(onnxd_kernels PRIVATE -O3)
else()
  # Tracing the comparisons of inner loops would be most of a fuzzer's work.
  target_compile_options(onnxd_kernels PRIVATE -fno-sanitize-coverage=trace-cmp)
  target_compile_options(onnxd_ops PRIVATE -fno-sanitize-coverage=trace-cmp)
endif()

# ops/SUBJECT/some_name_ops.cc is a family of operators, and defines RegisterSomeNameOps.
file(GLOB families CONFIGURE_DEPENDS ops/*/*_ops.cc)
foreach(family ${families})
  get_filename_component(words ${family} NAME_WE)
  string(REPLACE "_" ";" words ${words})
  set(function Register)
  foreach(word ${words})
    string(SUBSTRING ${word} 0 1 initial)
    string(SUBSTRING ${word} 1 -1 rest)
    string(TOUPPER ${initial} initial)
    string(APPEND function ${initial}${rest})
  endforeach()
  string(APPEND FAMILY_DECLARATIONS "void ${function}(OperatorRegistry& ops);\n")
  string(APPEND FAMILY_CALLS "    ${function}(*ops);\n")
endforeach()
configure_file(${PROJECT_SOURCE_DIR}/cmake/builtin_operators.cc.in builtin_operators.cc @ONLY)
target_sources(onnxd_ops PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/builtin_operators.cc)
