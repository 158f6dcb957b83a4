find_package(gRPC CONFIG REQUIRED GLOBAL)
find_package(spdlog CONFIG REQUIRED GLOBAL)
find_package(prometheus-cpp CONFIG REQUIRED GLOBAL)
find_package(simdjson CONFIG REQUIRED GLOBAL)
find_package(indicators CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(re2 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED GLOBAL)
find_package(aws-c-s3 CONFIG REQUIRED GLOBAL)
find_library(ZIP_LIBRARY zip REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_package(ZLIB REQUIRED GLOBAL)
find_path(BOOST_INCLUDE_DIR boost/beast.hpp REQUIRED)

# The S3 and audio libraries are not linked, but opened at first use (common/deferred_library.h).
# A macro gives each one's name to the file that opens it, and a list gives their paths to packagers.
set(deferred "$<TARGET_SONAME_FILE:AWS::aws-c-s3>\n")
set_property(SOURCE sources/s3/runtime.cc PROPERTY
  COMPILE_DEFINITIONS ONNXD_AWS_S3="$<TARGET_SONAME_FILE_NAME:AWS::aws-c-s3>")
foreach(soname libmpg123.so.0 libogg.so.0 libsndfile.so.1 libsoxr.so.0)
  string(REGEX REPLACE "^lib|\\..*" "" name ${soname})
  string(TOUPPER ${name} name)
  find_library(${name}_SONAME_FILE ${soname} REQUIRED)
  string(APPEND deferred "${${name}_SONAME_FILE}\n")
  set_property(SOURCE processors/audio/libraries.cc APPEND PROPERTY
    COMPILE_DEFINITIONS ONNXD_${name}="${soname}")
endforeach()
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/generated/deferred_libraries.txt CONTENT "${deferred}")

add_subdirectory(${PROJECT_SOURCE_DIR}/proto ${PROJECT_BINARY_DIR}/proto)

onnxd_header_set(protobuf_headers LIBRARIES protobuf::libprotobuf
  HEADERS condition_variable thread google/protobuf/generated_message_bases.h
          google/protobuf/map_field.h google/protobuf/message.h google/protobuf/repeated_field.h)
onnxd_header_set(grpc_headers LIBRARIES gRPC::grpc++
  HEADERS grpcpp/grpcpp.h grpcpp/impl/proto_utils.h google/protobuf/generated_message_bases.h
          google/protobuf/map_field.h)

set(HEADER_SET common_headers)
onnxd_layer(common onnxd_base simdjson::simdjson ${CMAKE_DL_LIBS})
onnxd_layer(metrics onnxd_common spdlog::spdlog prometheus-cpp::core absl::log_initialize
            absl::log_globals absl::log_sink_registry absl::synchronization)
onnxd_layer(processors onnxd_common onnxd_graph onnxd_codecs utf8proc::utf8proc ${PCRE2_LIBRARY})
target_link_libraries(onnxd_processors PRIVATE $<LINK_ONLY:onnxd_kernels>)
onnxd_layer(store onnxd_metrics onnxd_engine OpenSSL::Crypto)
set(HEADER_SET protobuf_headers)
onnxd_layer(config onnxd_store onnxd_messages)
set(HEADER_SET common_headers)
onnxd_layer(sources onnxd_config OpenSSL::SSL)
onnxd_layer(scheduler onnxd_metrics)
onnxd_layer(servables onnxd_config onnxd_processors onnxd_scheduler)
onnxd_layer(lifecycle onnxd_servables)
set(HEADER_SET protobuf_headers)
onnxd_layer(telemetry onnxd_sources)
onnxd_layer(api onnxd_lifecycle onnxd_telemetry ZLIB::ZLIB)
onnxd_layer(net onnxd_api OpenSSL::SSL)
onnxd_layer(http onnxd_net)
foreach(layer onnxd_net onnxd_http onnxd_sources)
  target_include_directories(${layer} SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
  if(ONNXD_SANITIZE)
    # Boost cannot ask for the compiler's features there, so it is told to assume them all.
    target_compile_definitions(${layer} PRIVATE BOOST_NO_COMPILER_CONFIG)
  endif()
endforeach()
set(HEADER_SET grpc_headers)
onnxd_layer(grpc onnxd_net gRPC::grpc++)
onnxd_layer(cli onnxd_grpc onnxd_http onnxd_sources onnxd_services CLI11::CLI11
            indicators::indicators ${ZIP_LIBRARY} re2::re2)

set_source_files_properties(api/version.cc PROPERTIES
  COMPILE_DEFINITIONS ONNXD_VERSION="${PROJECT_VERSION}")
if(NOT ONNXD_SANITIZE)
  # Parsing flags takes no time, and optimizing the parser takes a lot.
  set_source_files_properties(cli/command_line.cc PROPERTIES COMPILE_OPTIONS -O0
                              SKIP_PRECOMPILE_HEADERS ON)

  find_library(JEMALLOC_LIBRARY jemalloc REQUIRED)
  target_link_libraries(onnxd_common PUBLIC ${JEMALLOC_LIBRARY})
  set_source_files_properties(common/allocator.cc PROPERTIES COMPILE_DEFINITIONS ONNXD_JEMALLOC)
endif()

# The demo model is part of the program, so that `serve --demo` works wherever that is copied.
set(demo ${PROJECT_SOURCE_DIR}/config/demo/digits.onnx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${demo})
file(READ ${demo} demo_bytes HEX)
string(REGEX REPLACE "(..)" "0x\\1," demo_bytes ${demo_bytes})
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/demo_model.inc CONTENT "${demo_bytes}\n")

# So is the web page.
file(GLOB page_files CONFIGURE_DEPENDS http/page/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})
set(page_table "")
foreach(file ${page_files})
  get_filename_component(name ${file} NAME)
  file(SIZE ${file} size)
  if(size GREATER 65000)
    message(FATAL_ERROR "Split ${file}: Clang warns of a string literal over 65,536 bytes")
  endif()
  file(READ ${file} content)
  string(APPEND page_table "{\"${name}\", R\"page(${content})page\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/page_files.inc CONTENT "@page_table@" @ONLY)

# main() comes from onnxd_cli.
file(CONFIGURE OUTPUT onnxd.cc CONTENT "")
add_executable(onnxd ${CMAKE_CURRENT_BINARY_DIR}/onnxd.cc)
target_link_libraries(onnxd PRIVATE onnxd_cli)
if(NOT ONNXD_SANITIZE)
  # Most of start-up is the dynamic loader's search for 25,000 symbols, each through over 100
  # libraries in link order. So those that define most of them come first, after the allocator.
  target_link_options(onnxd PRIVATE ${JEMALLOC_LIBRARY} $<TARGET_LINKER_FILE:gRPC::grpc>
                      $<TARGET_LINKER_FILE:protobuf::libprotobuf> -lstdc++)
endif()
