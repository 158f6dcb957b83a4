// An inference call, independent of its transport.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/lifecycle/model_version.h"
#include "server/servables/infer_request.h"

namespace onnxd {

struct InferResponse {
  // The version that answered.
  ModelVersionPtr model;
  // In the requested order. An optional output that has no value is left out.
  std::vector<InferOutput> outputs;
  TokenUsage usage;
};

using InferCallback = std::function<void(absl::StatusOr<InferResponse>)>;

// Whether the task writes its reply token by token.
constexpr bool Generates(TaskKind kind) {
  return kind == TaskKind::kGeneration || kind == TaskKind::kTranscription;
}

// A transport's end of a reply that comes in pieces. The InferCallback gets the last piece, or an
// error. No method may wait.
class PieceSink {
 public:
  // A sink that has more than this left to send is congested.
  static constexpr int64_t kMaxUnsentBytes = 64 << 10;

  virtual ~PieceSink() = default;

  // Called first, and only if the request asks for a stream and its model can give one.
  virtual void Begin() {}
  // As in ReplySink.
  virtual void Send(const InferResponse& piece) = 0;
  virtual bool Congested() const = 0;
};

// Hands the request to the model's servable, and counts its outcome in the model's statistics.
// Without `pieces` there is one reply, even to a request that asks for a stream.
void SubmitRequest(const ModelVersionPtr& model, InferRequest request, InferCallback done,
                   std::shared_ptr<PieceSink> pieces = nullptr);

}  // namespace onnxd
