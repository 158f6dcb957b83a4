// ModelInferRequest and ModelInferResponse, to and from the API's forms.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/api/inference.h"
#include "server/api/shared_tensors.h"

namespace inference {
class ModelInferRequest;
}

namespace onnxd {

// The result borrows from `message`. Decoding errors are stored in InferRequest::malformed. The
// tensors in shared memory are only listed in `shared`.
InferRequest DecodeRequest(const inference::ModelInferRequest& message, SharedTensors& shared);

enum class ReplyRole : uint8_t {
  kUnary,
  // These are wrapped in a ModelStreamInferResponse, and differ in triton_final_response.
  kPiece,
  kFinal,
};

// Encodes a ModelInferResponse. The bytes share the elements of large outputs, and count against
// the memory budget until they are freed. A typed request gets a typed reply, unless `always_raw`.
absl::StatusOr<grpc::ByteBuffer> EncodeResponse(const inference::ModelInferRequest& request,
                                                const InferResponse& response, ReplyRole role,
                                                bool always_raw, const SharedTensors& shared);

// Whether a reply in pieces should end with a message that has no outputs.
bool WantsEmptyFinalResponse(const inference::ModelInferRequest& request);

absl::StatusOr<grpc::ByteBuffer> EncodeStreamError(const inference::ModelInferRequest& request,
                                                   const absl::Status& error);

}  // namespace onnxd
