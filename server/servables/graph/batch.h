// Runs several requests as one batch, for models whose samples are proved independent.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/graph/queued_request.h"

namespace onnxd {

// The size of the inputs' first axis, or 0 if the proof does not cover the request (see Batching).
int64_t MergeableBatchSize(const Model& model, const QueuedRequest& request);

// For two requests that have such a size: whether they differ in nothing else.
bool CanMerge(const QueuedRequest& a, const QueuedRequest& b);

// Gives each request's outputs. A failure may be the fault of any one request.
absl::StatusOr<std::vector<std::vector<NamedValue>>> RunBatch(const Model& model,
                                                              const QueuedRequests& requests,
                                                              const RunControl& control,
                                                              int threads, ComputeTimes& times);

}  // namespace onnxd
