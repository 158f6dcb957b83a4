// The tensors that a step may use, and how shapes are adjusted between models that differ in
// whether they have a batch axis.
#pragma once

#include <span>
#include <string_view>

#include "engine/tensor/tensor.h"
#include "server/config/pipeline_config.h"
#include "server/servables/task_info.h"

namespace onnxd {

// Those of a member's graph or of its task, or an ensemble's own. It borrows them.
struct MemberTensors {
  static MemberTensors Of(const ServingConfig& signature);
  // The task's, if the step feeds one of them. `task` may be null.
  static MemberTensors Of(const ServingConfig& signature, const TaskInfo* task,
                          const EnsembleStep& step);
  static MemberTensors OfTask(const TaskInfo& task);

  std::span<const TensorConfig> inputs;
  std::span<const TensorConfig> outputs;
  int max_batch_size = 0;
  // Whether no config gives the shapes. Triton would show [N] as [N,1], and a scalar as [1].
  bool loose = false;
  bool is_task = false;

  // With the batch axis, if there is one.
  Shape FullShape(const TensorConfig& tensor) const;
  // Gives `tensor` the rank of `wanted`, if adding or dropping an axis of size 1 makes it fit.
  void Fit(const TensorConfig& wanted, Tensor& tensor) const;
};

// Null if there is none.
const TensorConfig* FindTensor(std::span<const TensorConfig> tensors, std::string_view name);

// Whether some tensor could have both shapes.
bool MayMatch(Dims a, Dims b);

}  // namespace onnxd
