// Converts gRPC's bytes and statuses. Calls are parsed here rather than by gRPC, so that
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

// For a call that needs no token, or whose request is only a name.
inline constexpr int64_t kMaxProbeBytes = 4096;

// The largest message that is read at all. One just over --max-request-bytes is read, so that a
// stream can refuse it and go on, and an upload's chunks always fit.
int64_t MaxMessageBytes(int64_t max_request_bytes);

absl::Status RequestTooLarge(int64_t bytes, int64_t max_request_bytes);

// Whether parsing may take long, because the message is large or compressed.
bool IsSlowToParse(const grpc::ByteBuffer& bytes);

// Decompresses the message if need be, and refuses it if it then has more than `max_bytes`. Empties
// `bytes`. The reservation stands for the memory of `message`, and `parsed_bytes` gets its
// size once decompressed.
absl::StatusOr<Reservation> Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message,
                                  int64_t max_bytes, int64_t* parsed_bytes = nullptr);

// Uninitialized bytes. If they are many, they count against the budget until the library frees
// them.
absl::StatusOr<grpc::Slice> AllocateSlice(int64_t size);

// These fail only for a message of more than a few kilobytes.
absl::StatusOr<grpc::Slice> SerializeToSlice(const google::protobuf::Message& message);
absl::StatusOr<grpc::ByteBuffer> Serialize(const google::protobuf::Message& message);

}  // namespace onnxd
