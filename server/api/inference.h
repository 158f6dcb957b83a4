// An inference call, independent of its transport.
#pragma once

#include <functional>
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

// Hands the request to the model's servable, and counts its outcome in the model's statistics.
void SubmitRequest(const ModelVersionPtr& model, InferRequest request, InferCallback done);

}  // namespace onnxd
