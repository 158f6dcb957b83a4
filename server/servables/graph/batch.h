// Running several jobs as one, for models whose rows are proven to be independent.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/graph/job.h"

namespace onnxd {

// The size of the first axis, or 0 if the job is not one that the proof covers (see Batching).
int64_t MergeableRows(const Model& model, const Job& job);

// For two jobs with MergeableRows: whether they differ in nothing but those.
bool CanMerge(const Job& a, const Job& b);

// Gives each job's outputs. A failure may be the fault of any one job.
absl::StatusOr<std::vector<std::vector<NamedValue>>> RunBatch(const Model& model,
                                                              std::span<const Job* const> jobs,
                                                              const RunControl& control,
                                                              ComputeTimes& times);

}  // namespace onnxd
