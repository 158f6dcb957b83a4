// Runs one operator eagerly, without a plan: for constant folding, for nodes whose shapes
// depend on data, and for operators that are made of others.
#pragma once

#include <span>
#include <vector>

#include "engine/graph/operator.h"

namespace onnxd {

// Resets the outputs, runs Infer if it can be run, and refuses shapes that are too large.
absl::Status InferOutputs(const Operator& op, std::span<const ValueInfo* const> inputs,
                          std::span<ValueInfo* const> outputs);

// True if every output is known to be empty, so that the node need not run.
bool HasNothingToCompute(const NodeInfo& node);

// Infers, prepares and runs. Absent inputs and outputs are null. `declared`, if given, is what was
// known of the inputs beforehand: it stands in for absorbed inputs and empty optionals. An output
// that is a view of a borrowed input is copied.
absl::Status Evaluate(const Operator& op, std::span<const Value* const> inputs,
                      std::span<Value* const> outputs, const RunEnvironment& environment,
                      std::span<const ValueInfo* const> declared = {});

// Evaluate for tensor inputs (null where absent) and a single output.
absl::StatusOr<Tensor> Evaluate(const Operator& op, const std::vector<Tensor>& inputs,
                                const RunEnvironment& environment);
// Evaluates on the calling thread, with no deadline.
absl::StatusOr<Tensor> Evaluate(const Operator& op, const std::vector<Tensor>& inputs);

}  // namespace onnxd
