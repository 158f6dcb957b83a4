// An inference request and its outputs, in no particular wire format.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "engine/model.h"

namespace onnxd {

using Parameter = std::variant<bool, int64_t, uint64_t, double, std::string_view>;

// These take each parameter that came with a request. Unknown ones are ignored, but for those whose
// neglect would give wrong answers: sequences and shared memory.
absl::Status CheckInputParameter(std::string_view key, const Parameter& value);

struct RequestedOutput {
  std::string name;
  // Above 0: the output becomes that many strings, "value:index[:label]", highest first.
  int64_t classification = 0;

  absl::Status SetParameter(std::string_view key, const Parameter& value);
};

// What it borrows (tensors' elements, the cancellation flag) must last until it has been
// answered. The protocol counts those bytes against the memory budget, with a Reservation.
struct InferRequest {
  std::string model_name;
  // As sent. Empty means the active version.
  std::string model_version;
  // In the shapes that they had on the wire.
  std::vector<NamedValue> inputs;
  // Empty means all.
  std::vector<RequestedOutput> outputs;
  // 1 is the most urgent; 0 is the model's default.
  uint64_t priority = 0;
  // How long it may wait in the queue; 0 is the model's default.
  std::chrono::microseconds timeout{0};
  // The transport's deadline, and a flag that it sets when the client has gone.
  RunControl control;
  // Why the rest of the request could not be decoded, if so. Api::Infer answers with this, and
  // counts it against the model.
  absl::Status malformed;

  absl::Status SetParameter(std::string_view key, const Parameter& value);
};

// The output parameter that carries InferOutput::class_labels.
inline constexpr std::string_view kClassLabelsParameter = "class_labels";

struct InferOutput {
  std::string name;
  // Its type has a DatatypeName, and it borrows nothing.
  Tensor tensor;
  // For a ZipMap output, the labels of its columns as a JSON array. It lives as long as the model.
  std::string_view class_labels;
};

}  // namespace onnxd
