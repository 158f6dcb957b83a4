// Between gRPC's bytes and statuses, and ours. Calls are parsed here rather than by gRPC, so that
// the caller is authorized and the memory is reserved first.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"

namespace onnxd {

// Shortens a message that clients would drop for its length.
grpc::Status ToGrpc(const absl::Status& status);

// Empties `bytes`. The reservation stands for the memory of `message`.
absl::StatusOr<Reservation> Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

grpc::ByteBuffer Serialize(const google::protobuf::Message& message);

}  // namespace onnxd
