#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// The `count` highest elements as "value:index[:label]": of each row if `by_row`, or else of the
// flattened tensor. Ties go to the lower index, and NaN comes last. Where there is one label for
// each column of the last axis, an element has its column's.
absl::StatusOr<Tensor> Classify(const Tensor& scores, int64_t count, bool by_row,
                                std::span<const std::string> labels);

// ValueSpec::class_labels as text; empty for the null tensor.
std::vector<std::string> LabelTexts(const Tensor& class_labels);

}  // namespace onnxd
