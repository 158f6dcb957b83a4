// What a kernel sees while it runs.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "engine/base/parallel.h"
#include "engine/tensor/value.h"

namespace onnxd {

// The deadline and cancellation flag of a run.
struct RunControl {
  using Clock = std::chrono::steady_clock;

  Clock::time_point deadline = Clock::time_point::max();
  const std::atomic<bool>* cancelled = nullptr;

  // CANCELLED or DEADLINE_EXCEEDED once the run should stop.
  absl::Status Check() const;
  bool Interrupted() const { return !Check().ok(); }
};

// What all the nodes of one run share.
struct RunEnvironment {
  Parallel& parallel;
  const RunControl& control;
};

class RunContext {
 public:
  // Absent inputs and outputs are null. Outputs whose shapes Infer determined are already
  // allocated.
  RunContext(std::span<const Value* const> inputs, std::span<Value* const> outputs,
             std::byte* scratch, const RunEnvironment& environment)
      : inputs_(inputs), outputs_(outputs), scratch_(scratch), environment_(environment) {}

  int num_inputs() const { return static_cast<int>(inputs_.size()); }
  int num_outputs() const { return static_cast<int>(outputs_.size()); }
  bool has_input(int i) const { return i < num_inputs() && inputs_[i] != nullptr; }
  bool has_output(int i) const { return i < num_outputs() && outputs_[i] != nullptr; }

  const Value& input_value(int i) const { return *inputs_[i]; }
  const Tensor& input_tensor(int i) const { return inputs_[i]->tensor(); }
  Tensor& output_tensor(int i) { return outputs_[i]->tensor(); }

  // Pointers to the elements, which are only guaranteed the alignment of their type. Null for an
  // absent input or output.
  template <typename T>
  const T* input(int i) const {
    return has_input(i) ? input_tensor(i).data<T>() : nullptr;
  }
  template <typename T>
  T* output(int i) {
    return has_output(i) ? output_tensor(i).mutable_data<T>() : nullptr;
  }

  // For outputs whose shapes depend on the data. Both also work for any other output.
  // SetOutput copies a borrowed tensor, and ignores an absent output.
  absl::StatusOr<Tensor*> AllocateOutput(int i, DType dtype, Dims shape);
  absl::Status SetOutput(int i, const Value& value);

  // The bytes that the Kernel asked for, uninitialized and aligned to kAlignment.
  template <typename T = std::byte>
  T* scratch() const {
    return reinterpret_cast<T*>(scratch_);
  }

  Parallel& parallel() const { return environment_.parallel; }
  const RunEnvironment& environment() const { return environment_; }

  // The executor checks between nodes, and Parallel::ForRanges between ranges. A kernel checks in
  // any other loop that can take more than some milliseconds; see WorkMeter.
  absl::Status CheckInterrupt() const { return environment_.control.Check(); }

 private:
  std::span<const Value* const> inputs_;
  std::span<Value* const> outputs_;
  std::byte* scratch_;
  const RunEnvironment& environment_;
};

}  // namespace onnxd
