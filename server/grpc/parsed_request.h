// An inference request, as both ModelInfer and ModelStreamInfer hold it.
#pragma once

#include <atomic>
#include <chrono>

#include "inference.pb.h"
#include "server/api/wire_tensor.h"
#include "server/grpc/infer_codec.h"
#include "server/grpc/router.h"
#include "server/metrics/call_record.h"

namespace onnxd {

inline RunControl ControlOf(const grpc::CallbackServerContext& context,
                            const std::atomic<bool>& cancelled) {
  RunControl control{.cancelled = &cancelled};
  const auto left = context.deadline() - std::chrono::system_clock::now();
  if (left < std::chrono::years(1)) control.deadline = RunControl::Clock::now() + left;
  return control;
}

// One request, parsed, for as long as the API borrows from it.
struct ParsedRequest {
  absl::StatusOr<InferRequest> Decode(grpc::ByteBuffer& bytes, const RunControl& control,
                                      const TransportOptions& options) {
    always_raw = options.raw_grpc_replies;
    const int64_t max_request_bytes = options.max_request_bytes;
    int64_t size = 0;
    ASSIGN_OR_RETURN(memory, Parse(bytes, message, MaxMessageBytes(max_request_bytes), &size));
    // An oversized request is still parsed, since a refusal on a stream must carry the request's
    // id.
    if (size > max_request_bytes) return RequestTooLarge(size, max_request_bytes);
    if (record != nullptr) {
      record->BeginInference(message.model_name(), message.model_version(), message.id());
    }
    InferRequest request = DecodeRequest(message, shared);
    ASSIGN_OR_RETURN(characters, ReserveCharacters(request.inputs));
    request.control = control;
    request.trace = {record};
    return request;
  }

  absl::StatusOr<grpc::ByteBuffer> Encode(const absl::StatusOr<InferResponse>& response,
                                          ReplyRole role) const {
    RETURN_IF_ERROR(response.status());
    return EncodeResponse(message, *response, role, always_raw, shared);
  }

  // Frees the inputs, which need not wait for a slow reader of the reply. Clear would keep them.
  void Free() {
    inference::ModelInferRequest().Swap(&message);
    memory = {};
    characters = {};
    shared = {};
  }

  inference::ModelInferRequest message;
  Reservation memory;
  Reservation characters;
  SharedTensors shared;
  // Set it before Decode, if the call has one.
  std::shared_ptr<CallRecord> record;
  bool always_raw = false;
};

}  // namespace onnxd
