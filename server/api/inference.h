// An inference call, apart from how it travelled.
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
  // In the order asked for. An optional output that came back as nothing is left out.
  std::vector<InferOutput> outputs;
};

using InferCallback = std::function<void(absl::StatusOr<InferResponse>)>;

// Hands the request to the model's servable, and counts its outcome in the model's statistics.
void SubmitRequest(const ModelVersionPtr& model, InferRequest request, InferCallback done);

}  // namespace onnxd
