#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// The `count` highest elements as "value:index[:label]": of each sample if `batched`, or else of
// the flattened tensor. Ties go to the lower index, and NaN comes last. Where there is one label
// for each column of the last axis, an element gets the label of its column. The text counts
// against the memory budget for as long as the result lives.
absl::StatusOr<Tensor> Classify(const Tensor& scores, int64_t count, bool batched,
                                std::span<const std::string> labels, const RunControl& control);

// ValueSpec::class_labels as text; empty for the null tensor.
std::vector<std::string> LabelTexts(const Tensor& class_labels);

}  // namespace onnxd
