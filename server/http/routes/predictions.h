// The reply to `:predict`: a graph's outputs, row by row.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/http/transport/message.h"
#include "server/lifecycle/model_version.h"

namespace onnxd::rest {

// The outputs of one run.
struct PredictedRows {
  int64_t rows = 0;
  std::vector<InferOutput> outputs;
};

// Gives "predictions" and, for a classifier, "probabilities" and "classes". There is at least one
// run. An output must have the rows on its first axis, unless each row had a run of its own.
absl::StatusOr<HttpResponse> EncodePredictions(const ModelVersion& model,
                                               std::span<const PredictedRows> runs,
                                               bool one_row_a_run);

}  // namespace onnxd::rest
