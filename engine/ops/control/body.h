// What the operators that run subgraphs share.
#pragma once

#include <memory>
#include <vector>

#include "engine/graph/operator.h"
#include "engine/graph/subgraph.h"

namespace onnxd {

// One subgraph of a node, whose captured values are the node's inputs from `first_capture` on.
class Body {
 public:
  Body(std::shared_ptr<const Subgraph> subgraph, int first_capture)
      : subgraph_(std::move(subgraph)), first_capture_(first_capture) {}

  int num_outputs() const { return subgraph_->num_outputs(); }
  int end_of_captures() const { return first_capture_ + subgraph_->captures; }

  // What holds of an output whatever the inputs are.
  ValueInfo General(int output) const;

  // What holds of the outputs for these own inputs and the node's captured ones.
  absl::StatusOr<std::vector<ValueInfo>> Infer(std::vector<ValueInfo> inputs,
                                               const NodeInfo& node) const;

  // A list of inputs for Run: room for the own ones, and then the captured ones.
  std::vector<Value> MakeInputs(const RunContext& run) const;
  absl::StatusOr<std::vector<Value>> Run(std::span<const Value> inputs,
                                         const RunContext& run) const;

 private:
  std::shared_ptr<const Subgraph> subgraph_;
  int first_capture_;
};

// An operator that runs subgraphs. It sets its outputs' types in Infer, whatever the ranks.
class ControlFlow : public Operator {
 public:
  bool InfersWithoutRanks() const final { return true; }
  Folding folding() const final { return Folding::kNever; }
  double Flops(const NodeInfo& /*node*/) const final { return 0; }

  Kernel Prepare(const PrepareContext& /*ctx*/) const final {
    return [this](RunContext& run) { return Run(run); };
  }

 protected:
  virtual absl::Status Run(RunContext& run) const = 0;

  // True if the node is about to run on inputs that are all at hand. Going through the subgraphs
  // for their shapes would then cost time and tell nothing that running does not.
  static bool IsAboutToRun(const NodeInfo& node);
};

// The value of a tensor that must hold exactly one integer or bool.
absl::StatusOr<int64_t> SingleValue(const Value& value, std::string_view what);

// A value of the same type as `info`, of any shape.
ValueInfo AnyShape(const ValueInfo& info);

}  // namespace onnxd
