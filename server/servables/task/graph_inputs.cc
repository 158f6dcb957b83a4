#include "server/servables/task/graph_inputs.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

using Types = TypeList<int64_t, int32_t, float, bool>;

}  // namespace

absl::Status CheckGraphInputs(const ModelSummary& graph, std::span<const std::string_view> known) {
  for (const ValueSpec& input : graph.inputs) {
    if (input.optional) continue;
    if (std::ranges::count(known, input.name) == 0) {
      return Invalid("the graph needs the input %s, but the task gives only %s", Quoted(input.name),
                     absl::StrJoin(known, ", "));
    }
    if (!input.shape.empty() && SurelyDiffer(input.shape[0], 1)) {
      return Invalid("the input %s is %s, but the task needs a batch size that is dynamic or 1",
                     Quoted(input.name), input.TypeString());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckIntegerInput(const ValueSpec& input, int rank) {
  if (input.kind == ValueKind::kTensor && Types::kSet.contains(input.dtype) &&
      (!input.has_rank || std::ssize(input.shape) == rank)) {
    return absl::OkStatus();
  }
  return Invalid("the input %s is %s, but the task needs %s with %d axes", Quoted(input.name),
                 input.TypeString(), Types::kSet.ToString(), rank);
}

absl::StatusOr<Tensor> IntegerTensor(DType dtype, Dims shape,
                                     absl::FunctionRef<int64_t(int64_t)> value) {
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, shape));
  Types::Visit(dtype, [&]<typename T>() {
    T* elements = tensor.mutable_data<T>();
    for (int64_t i = 0; i < tensor.size(); ++i) elements[i] = static_cast<T>(value(i));
  });
  return tensor;
}

}  // namespace onnxd
