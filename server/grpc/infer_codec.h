// ModelInferRequest and ModelInferResponse, to and from the API's forms.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include "absl/status/statusor.h"
#include "server/api/inference.h"

namespace inference {
class ModelInferRequest;
}

namespace onnxd {

// The result borrows from `message`. Decoding errors are stored in InferRequest::malformed.
InferRequest DecodeRequest(const inference::ModelInferRequest& message);

// Encodes a ModelInferResponse, wrapped in a ModelStreamInferResponse if `in_stream` is set. The
// bytes share the elements of large outputs, and count against the memory budget until they are
// freed. A typed request gets a typed reply, unless `always_raw`.
absl::StatusOr<grpc::ByteBuffer> EncodeResponse(const inference::ModelInferRequest& request,
                                                const InferResponse& response, bool in_stream,
                                                bool always_raw);

absl::StatusOr<grpc::ByteBuffer> EncodeStreamError(const inference::ModelInferRequest& request,
                                                   const absl::Status& error);

}  // namespace onnxd
