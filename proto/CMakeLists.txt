# Generated code: onnxd_messages needs only protobuf, and onnxd_services adds gRPC's stubs.
# Only clients need those: the server routes by the table in server/grpc.

# It is large and only passes calls on, so it is built for a short compile.
if(NOT ONNXD_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1")
endif()

set(out ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${out})
set(with_stubs inference onnxd/v1/admin)
foreach(name ${with_stubs} model_config grpc/health/v1/health grpc/reflection/v1/reflection)
  set(files ${out}/${name}.pb.cc ${out}/${name}.pb.h)
  list(APPEND messages ${files})
  set(grpc_flags)
  if(name IN_LIST with_stubs)
    list(APPEND files ${out}/${name}.grpc.pb.cc ${out}/${name}.grpc.pb.h)
    list(APPEND services ${out}/${name}.grpc.pb.cc ${out}/${name}.grpc.pb.h)
    set(grpc_flags --grpc_out=${out} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  add_custom_command(OUTPUT ${files} DEPENDS ${name}.proto
    COMMAND protobuf::protoc -I. --cpp_out=${out} ${grpc_flags} ${name}.proto
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
endforeach()

# The tests make their client, and their list of RPCs, from this.
file(GLOB_RECURSE protos RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.proto)
add_custom_command(OUTPUT ${out}/descriptors.binpb DEPENDS ${protos}
  COMMAND protobuf::protoc -I. --include_imports --descriptor_set_out=${out}/descriptors.binpb
          ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

add_library(onnxd_messages STATIC ${messages} ${out}/descriptors.binpb)
target_include_directories(onnxd_messages SYSTEM PUBLIC ${out})
target_link_libraries(onnxd_messages PUBLIC protobuf::libprotobuf)
target_compile_options(onnxd_messages PRIVATE -w)

add_library(onnxd_services STATIC ${services})
target_link_libraries(onnxd_services PUBLIC onnxd_messages gRPC::grpc++)
target_compile_options(onnxd_services PRIVATE -w)
