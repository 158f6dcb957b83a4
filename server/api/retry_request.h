#pragma once

#include <functional>

#include "server/api/inference.h"

namespace onnxd {

// Is shown a request's failure. If it returns true, it has taken the request over.
using Retry = std::function<bool(const absl::Status& failure)>;

// SubmitRequest, except that a failure that `retry` takes over is neither counted nor reported.
void SubmitWithRetry(const ModelVersionPtr& model, InferRequest request, InferCallback done,
                     std::shared_ptr<PieceSink> pieces, Retry retry);

// SubmitRequest, for a caller that must keep `model` and can safely have the request run twice. In
// on-demand mode, a run that lacks memory is repeated while busy models are evicted.
void SubmitHolding(const ModelVersionPtr& model, InferRequest request, InferCallback done);

}  // namespace onnxd
