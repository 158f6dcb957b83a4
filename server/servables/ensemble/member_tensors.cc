#include "server/servables/ensemble/member_tensors.h"

#include <algorithm>

namespace onnxd {

MemberTensors MemberTensors::Of(const ServingConfig& signature) {
  return {.inputs = signature.inputs,
          .outputs = signature.outputs,
          .max_batch_size = signature.max_batch_size,
          .loose = !signature.from_file};
}

MemberTensors MemberTensors::Of(const ServingConfig& signature, const TaskInfo* task,
                                const EnsembleStep& step) {
  // A graph may have an input of the same name, such as "image", but then not of strings.
  const auto is_for_task = [&](const auto& input) {
    const TensorConfig* of_graph = FindTensor(signature.inputs, input.first);
    return FindTensor(task->inputs, input.first) != nullptr &&
           (of_graph == nullptr || of_graph->dtype == DType::kString);
  };
  if (task == nullptr || std::ranges::none_of(step.inputs, is_for_task)) return Of(signature);
  return OfTask(*task);
}

MemberTensors MemberTensors::OfTask(const TaskInfo& task) {
  return {.inputs = task.inputs, .outputs = task.outputs, .loose = true, .is_task = true};
}

Shape MemberTensors::FullShape(const TensorConfig& tensor) const {
  Shape shape = tensor.dims;
  if (max_batch_size > 0) shape.insert(shape.begin(), kUnknown);
  return shape;
}

void MemberTensors::Fit(const TensorConfig& wanted, Tensor& tensor) const {
  const int rank = static_cast<int>(wanted.dims.size()) + (max_batch_size > 0 ? 1 : 0);
  if (wanted.any_rank || tensor.rank() == rank) return;
  const Shape full = FullShape(wanted);
  const auto take = [&](Dims shape) {
    if (!MayMatch(shape, full)) return false;
    tensor = tensor.View(shape);
    return true;
  };
  const Shape given = tensor.shape();
  if (tensor.rank() > rank) {
    if (max_batch_size == 0 && given[0] == 1) take(Dims(given).subspan(1));
    return;
  }
  Shape longer = given;
  longer.insert(longer.begin(), 1);
  if (max_batch_size > 0 && take(longer)) return;
  if (given.size() > 1) return;
  std::ranges::reverse(longer);
  take(longer);
}

const TensorConfig* FindTensor(std::span<const TensorConfig> tensors, std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &TensorConfig::name);
  return found == tensors.end() ? nullptr : &*found;
}

bool MayMatch(Dims a, Dims b) { return std::ranges::equal(a, b, std::not_fn(SurelyDiffer)); }

}  // namespace onnxd
