// Code shared by the operators that run subgraphs.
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
  int own_inputs() const { return subgraph_->own_inputs(); }
  int end_of_captures() const { return first_capture_ + subgraph_->captures; }

  // What is known of an output whatever the inputs are.
  ValueInfo General(int output) const;

  // What is known of the outputs, given the body's own inputs and the node's captured ones.
  absl::StatusOr<std::vector<ValueInfo>> Infer(std::vector<ValueInfo> inputs,
                                               const NodeInfo& node) const;

  // The runs of the body within one run of its node.
  class Runs {
   public:
    Runs(const Body& body, const RunContext& run);

    // Runs the body once. Moves from `own`, which holds the inputs that are not captured.
    absl::StatusOr<std::vector<Value>> Next(std::span<Value> own) {
      return session_->Run(own, captured_);
    }

   private:
    std::unique_ptr<SubgraphRunner::Session> session_;
    std::vector<Value> captured_;
  };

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

  // True if the content of every input is known, as it is just before the node runs. Inferring the
  // subgraphs' shapes would then cost time, and running gives those shapes anyway.
  static bool IsAboutToRun(const NodeInfo& node);
};

// The value of a tensor that must hold exactly one integer or bool.
absl::StatusOr<int64_t> SingleValue(const Value& value, std::string_view what);

// A value of the same type as `info`, of any shape.
ValueInfo AnyShape(const ValueInfo& info);

}  // namespace onnxd
