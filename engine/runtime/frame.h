// Runs the steps of a plan.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/base/memory.h"
#include "engine/runtime/plan.h"
#include "engine/runtime/profile.h"

namespace onnxd {

// The memory of one run: its arena and its values. It serves one run after another, of any plan of
// its graph.
class Frame {
 public:
  explicit Frame(const Graph& graph) : graph_(graph) {}

  // Takes the values out of `inputs`. Outputs that the plan leaves out are empty.
  absl::StatusOr<std::vector<Value>> Run(const Plan& plan, std::span<Value> inputs,
                                         const RunEnvironment& environment, Profile* profile);

  // The memory that the frame holds between runs.
  int64_t bytes() const { return arena_.size() + spares_.bytes(); }

 private:
  absl::Status FitArena(int64_t bytes);
  absl::Status RunSteps(const Plan& plan, const RunEnvironment& environment, Profile* profile);
  absl::StatusOr<std::vector<Value>> CollectOutputs(const Plan& plan) const;

  const Value* Find(const Plan& plan, ValueId id) const;
  void GatherOperands(const Plan& plan, const Step& step);
  void PoisonAllButOperands(const Step& step) const;
  const Tensor* InputToOverwrite(const Step& step, const ValueInfo& output) const;
  absl::Status RunPlanned(const Plan& plan, const Step& step, const RunEnvironment& environment);
  absl::Status RunDeferred(const Plan& plan, const Step& step, const RunEnvironment& environment);
  StepProfile Describe(const Plan& plan, const Step& step,
                       std::chrono::duration<double> time) const;

  const Graph& graph_;
  Buffer arena_;
  // By ValueId.
  std::vector<Value> slots_;
  // The current step's operands. They are members so that a warm run allocates nothing for them.
  std::vector<const Value*> inputs_;
  std::vector<Value*> outputs_;
  std::vector<const ValueInfo*> declared_;
  // Reusable blocks for values with data-dependent shapes, which have no place in the arena.
  SpareBlocks spares_;
};

}  // namespace onnxd
