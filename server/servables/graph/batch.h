// Runs several requests as one batch, for models whose samples are proved independent.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/graph/queued_request.h"

namespace onnxd {

// The size of the inputs' first axis, or 0 if the model's batching proof does not cover the request
// (see Batching).
int64_t MergeableBatchSize(const Model& model, const QueuedRequest& request);

// Whether two requests, each with a nonzero MergeableBatchSize, are compatible apart from their
// batch size.
bool CanMerge(const QueuedRequest& a, const QueuedRequest& b);

// Returns each request's outputs. Any one request may cause the whole batch to fail.
absl::StatusOr<std::vector<std::vector<NamedValue>>> RunBatch(const Model& model,
                                                              const QueuedRequests& requests,
                                                              const RunControl& control,
                                                              int threads, ComputeTimes& times);

}  // namespace onnxd
