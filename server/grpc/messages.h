// Converts gRPC's bytes and statuses. Calls are parsed here rather than by gRPC, so that
// the caller is authorized and the memory is reserved first.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"

namespace onnxd {

// Converts a status, truncating a message so long that clients would drop it.
grpc::Status ToGrpc(const absl::Status& status);

// The size limit for a call that needs no token, or whose request is only a name.
inline constexpr int64_t kMaxProbeBytes = 4096;

// The largest message that is read at all. One just over --max-request-bytes is read, so that a
// stream can refuse it and go on, and an upload's chunks always fit.
int64_t MaxMessageBytes(int64_t max_request_bytes);

absl::Status RequestTooLarge(int64_t bytes, int64_t max_request_bytes);

// Whether parsing may take long, because the message is large or compressed.
bool IsSlowToParse(const grpc::ByteBuffer& bytes);

// Decompresses the message if need be, and refuses it if it then has more than `max_bytes`. Empties
// `bytes`. The returned reservation accounts for the memory of `message`, and `parsed_bytes` gets
// its size once decompressed.
absl::StatusOr<Reservation> Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message,
                                  int64_t max_bytes, int64_t* parsed_bytes = nullptr);

// Allocates uninitialized bytes. A slice over 4 KiB counts against the memory budget until the
// library frees it.
absl::StatusOr<grpc::Slice> AllocateSlice(int64_t size);

// Serialization can fail only for a message over 4 KiB: at the memory budget, or at gRPC's 2 GiB
// limit.
absl::StatusOr<grpc::Slice> SerializeToSlice(const google::protobuf::Message& message);
absl::StatusOr<grpc::ByteBuffer> Serialize(const google::protobuf::Message& message);

}  // namespace onnxd
