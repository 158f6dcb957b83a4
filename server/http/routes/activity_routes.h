// What loaded versions are doing: their traffic, and the time of each node. None of these loads a
// version that loads on demand.
#pragma once

#include "server/http/routes/call.h"

namespace onnxd::rest {

// The totals of each version that has had a request: of the model in the path, with its latency
// histogram, or else of all models. For thousands of idle models that is a few bytes, where
// ModelStatistics is megabytes.
absl::StatusOr<HttpResponse> Traffic(Call& call);

// Gives the version's latest recording of its nodes. A POST starts a new one first.
absl::StatusOr<HttpResponse> NodeProfile(Call& call);

}  // namespace onnxd::rest
