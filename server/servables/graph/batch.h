// Runs several requests as one batch: packed, for models that pack tokens, or else concatenated,
// for models whose samples are proved independent.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/graph/queued_request.h"

namespace onnxd {

// The size of the inputs' first axis, or 0 if the model's batching proof does not cover the request
// (see Batching).
int64_t MergeableBatchSize(const Model& model, const QueuedRequest& request);

// The request's token count, or 0 if the model does not pack tokens, or the request overrides a
// default or fills a packed run by itself.
int64_t PackableTokens(const Model& model, const QueuedRequest& request);

// Whether two mergeable requests want the same outputs, and either both have tokens to pack, or
// they differ in shape only by their batch size.
bool CanMerge(const QueuedRequest& a, const QueuedRequest& b);

// Returns each request's outputs. Any one request may cause the whole batch to fail.
absl::StatusOr<std::vector<std::vector<NamedValue>>> RunBatch(const Model& model,
                                                              const QueuedRequests& requests,
                                                              const RunControl& control,
                                                              int threads, Profile* profile,
                                                              ComputeTimes& times);

}  // namespace onnxd
