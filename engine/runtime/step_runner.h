// Runs the steps of a plan.
#pragma once

#include <chrono>
#include <cstddef>
#include <span>
#include <vector>

#include "engine/runtime/growing_tensors.h"
#include "engine/runtime/plan.h"
#include "engine/runtime/profile.h"

namespace onnxd {

// Holds the values of one run, from Start to Finish. It serves one run after another, of any plan
// of its graph.
class StepRunner {
 public:
  explicit StepRunner(const Graph& graph) : graph_(graph) {}

  // Takes the values out of `inputs`. The plan and the arena must last until Finish.
  void Start(const Plan& plan, std::span<Value> inputs, std::span<std::byte> arena);
  // Gives a kPacked value its memory.
  void Place(ValueId id, std::byte* memory);
  // `steps` are the next ones of the plan.
  absl::Status Run(std::span<const Step> steps, const RunEnvironment& environment,
                   Profile* profile);
  // Drops the values that no step after `step` needs. Run does this for its own steps.
  void Release(const Step& step);
  // `status` tells how the steps ended. Outputs that the plan leaves out are empty.
  absl::StatusOr<std::vector<Value>> Finish(const absl::Status& status, const RunControl& control);

  // Null for a value that is absent.
  const Value* Find(ValueId id) const;
  // Call this before the step's values are released.
  StepProfile Describe(const Step& step, std::chrono::duration<double> time) const;

 private:
  absl::StatusOr<std::vector<Value>> CollectOutputs() const;
  void GatherOperands(const Step& step);
  void PoisonAllButOperands(const Step& step) const;
  const Tensor* InputToOverwrite(const Step& step, const ValueInfo& output) const;
  absl::Status RunStep(const Step& step, const RunEnvironment& environment);
  absl::Status RunPlanned(const Step& step, const RunEnvironment& environment);
  absl::Status RunDeferred(const Step& step, const RunEnvironment& environment);

  const Graph& graph_;
  const Plan* plan_ = nullptr;
  std::span<std::byte> arena_;
  // By ValueId.
  std::vector<Value> slots_;
  // The current step's operands. They are members so that a warm run allocates nothing for them.
  std::vector<const Value*> inputs_;
  std::vector<Value*> outputs_;
  std::vector<const ValueInfo*> declared_;
  GrowingTensors growing_;
};

}  // namespace onnxd
