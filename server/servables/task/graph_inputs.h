// Makes the inputs that text and image graphs take besides the data: ids, masks and positions.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "engine/graph/report.h"

namespace onnxd {

// Refuses a graph that needs an input which is not among `known`, or that cannot take a batch of 1.
absl::Status CheckGraphInputs(const ModelSummary& graph, std::span<const std::string_view> known);

// Refuses an input that IntegerTensor cannot fill, or that has another rank.
absl::Status CheckIntegerInput(const ValueSpec& input, int rank);

// A tensor whose element i is `value(i)`.
absl::StatusOr<Tensor> IntegerTensor(DType dtype, Dims shape,
                                     absl::FunctionRef<int64_t(int64_t)> value);

}  // namespace onnxd
