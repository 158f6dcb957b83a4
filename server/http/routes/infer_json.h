// The body of an inference call: JSON, which binary tensors may follow.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"
#include "server/api/inference.h"
#include "server/api/shared_tensors.h"
#include "server/common/json_writer.h"

namespace onnxd {

// How the client wants its answer.
struct ReplyForm {
  std::optional<std::string> id;
  bool binary_by_default = false;
  // The outputs whose encoding differs from `binary_by_default`.
  std::vector<std::string> exceptions;
  SharedTensors shared;
  // An ensemble's reply repeats it, as in Triton.
  SequencePlace sequence;
};

// `json_size` is the header Inference-Header-Content-Length, if there is one. `body` needs
// kJsonPadding after it, and must outlive the request.
absl::Status DecodeInferBody(std::string_view body, std::optional<int64_t> json_size,
                             InferRequest& request, ReplyForm& form);

// Decodes a body that holds only the raw bytes of the model's single input.
absl::Status DecodeRawBody(std::string_view body, const ServingConfig& config,
                           InferRequest& request, ReplyForm& form);

struct EncodedReply {
  std::string body;
  // Counts the body against the memory budget.
  Reservation memory;
  // Set if binary tensors follow the JSON.
  std::optional<int64_t> json_size;
};

// Whether encoding these outputs, and compressing them if `compressed`, takes over about a
// millisecond.
bool IsSlowToEncode(const std::vector<InferOutput>& outputs, const ReplyForm& form,
                    bool compressed);

absl::StatusOr<EncodedReply> EncodeInferReply(std::string_view name, std::string_view version,
                                              const std::vector<InferOutput>& outputs,
                                              const ReplyForm& form, bool is_ensemble = false);

// An upper bound for the text as a JSON string, with its quotes and a comma.
int64_t MaxJsonBytes(std::string_view text);
// An upper bound for a tensor's elements as JSON text.
int64_t MaxJsonBytes(const Tensor& tensor);

// Writes one element of a tensor, whose type must be one that the protocol supports.
void WriteElement(const Tensor& tensor, int64_t index, JsonWriter& json);

}  // namespace onnxd
