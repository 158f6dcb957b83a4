# Other builds declare the fuzzers only so that the linters know their flags.
add_library(fuzz_support STATIC EXCLUDE_FROM_ALL message_mutator.cc)
target_link_libraries(fuzz_support PUBLIC onnxd_base protobuf::libprotobuf)

function(onnxd_fuzzer name header_set)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cc)
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  target_precompile_headers(${name} REUSE_FROM ${header_set})
endfunction()

# The mutators are not under test, and their coverage would lead the fuzzers astray.
add_library(model_mutator OBJECT EXCLUDE_FROM_ALL model_mutator.cc)
target_link_libraries(model_mutator PUBLIC fuzz_support ONNX::onnx ONNX::onnx_proto)
if(ONNXD_SANITIZE)
  target_compile_options(fuzz_support PRIVATE -fno-sanitize=all -O1)
  target_compile_options(model_mutator PRIVATE -fno-sanitize=all -O1)
endif()
onnxd_fuzzer(model_fuzzer onnx_headers onnxd_engine model_mutator)

if(ONNXD_BUILD_SERVER)
  add_library(fuzzed_api OBJECT EXCLUDE_FROM_ALL fuzzed_api.cc)
  target_link_libraries(fuzzed_api PUBLIC onnxd_api)
  onnxd_fuzzer(rest_fuzzer protobuf_headers onnxd_http fuzzed_api)
  onnxd_fuzzer(grpc_fuzzer grpc_headers onnxd_grpc fuzzed_api fuzz_support)
  onnxd_fuzzer(tokenizer_fuzzer common_headers onnxd_processors)
  onnxd_fuzzer(csv_fuzzer common_headers onnxd_processors)
  onnxd_fuzzer(image_fuzzer common_headers onnxd_processors)
endif()
