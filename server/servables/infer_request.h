// An inference request and its outputs, in no particular wire format.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "engine/model.h"
#include "server/servables/parameter.h"
#include "server/servables/task_options.h"

namespace onnxd {

class CallRecord;
class EnsembleMembers;
struct SequenceState;

// A request's place in the trace of its call.
struct TraceHandle {
  // Null unless the server has an access log or exports spans.
  std::shared_ptr<CallRecord> call;
  // The span of the ensemble that made the request, or 0 for a request of the call itself.
  uint64_t parent_span = 0;
};

struct RequestedOutput {
  std::string name;
  // If above 0, the output is replaced by its top classes: this many "value:index[:label]" strings,
  // highest first.
  int64_t classification = 0;
  // As InferRequest::in_graph_shapes.
  bool in_graph_shape = false;

  absl::Status SetParameter(std::string_view key, const Parameter& value);
};

// A number and a string are different ids, even if they read alike.
using SequenceId = std::variant<uint64_t, std::string>;

// A request's place in a sequence.
struct SequencePlace {
  // 0 if the request is in no sequence.
  SequenceId id;
  bool start = false;
  bool end = false;
  // What the earlier requests left. The servable updates it if this one succeeds. Null if the
  // sequence has not been started.
  SequenceState* state = nullptr;

  bool has_id() const { return id != SequenceId(); }
};

// Everything that the request borrows (tensor data, the cancellation flag) must stay valid until it
// has been answered. The protocol counts those bytes against the memory budget, with a Reservation.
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
  // The error from decoding the request, if any. Api::Infer replies with it, and counts it as a
  // failure of the model.
  absl::Status malformed;
  TaskOptions task;
  // Set by a task for the requests that it makes, to which the config's tensors do not apply.
  bool in_graph_shapes = false;
  // Set for the server's own requests, which the statistics and the response cache leave out.
  bool uncounted = false;
  SequencePlace sequence;
  // Set for a step of an ensemble: the versions that the outermost ensemble has chosen.
  const EnsembleMembers* members = nullptr;
  // A step of an ensemble inherits it.
  TraceHandle trace;

  // Unknown parameters are ignored.
  absl::Status SetParameter(std::string_view key, const Parameter& value);
};

// The output parameter that carries InferOutput::class_labels.
inline constexpr std::string_view kClassLabelsParameter = "class_labels";

struct InferOutput {
  std::string name;
  // Always of a type that has a DatatypeName, and never borrows its data.
  Tensor tensor;
  // For a ZipMap output and for a task's scores, the labels of the columns as a JSON array. It
  // lives as long as the model.
  std::string_view class_labels;
};

// What a text task has read and written.
struct TokenUsage {
  int64_t tokens = 0;
  int64_t truncated_inputs = 0;
  // For generation: how many of `tokens` came from a reused prefix, and how many it has written.
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
};

}  // namespace onnxd
