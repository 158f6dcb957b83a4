#include "engine/graph/run_context.h"

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"

namespace onnxd {

absl::Status RunControl::Check() const {
  if (cancelled != nullptr && cancelled->load(std::memory_order_relaxed)) {
    return absl::CancelledError("the run was cancelled");
  }
  if (deadline != Clock::time_point::max() && Clock::now() > deadline) {
    return absl::DeadlineExceededError("the run passed its deadline");
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor*> RunContext::AllocateOutput(int i, DType dtype, Dims shape) {
  Tensor& output = output_tensor(i);
  if (!output) {
    ASSIGN_OR_RETURN(output, Tensor::Allocate(dtype, shape));
  } else if (output.dtype() != dtype || !std::ranges::equal(output.shape(), shape)) {
    return absl::InternalError(absl::StrCat("output ", i, " was planned as ", output.TypeString(),
                                            ", but came out as ", dtype, ShapeString(shape)));
  }
  return &output;
}

absl::Status RunContext::SetOutput(int i, const Value& value) {
  if (!has_output(i)) return absl::OkStatus();
  if (!outputs_[i]->is_tensor()) {
    ASSIGN_OR_RETURN(*outputs_[i], value.Owned());
    return absl::OkStatus();
  }
  const Tensor& tensor = value.tensor();
  ASSIGN_OR_RETURN(Tensor* const output, AllocateOutput(i, tensor.dtype(), tensor.shape()));
  CopyElements(tensor.dtype(), tensor.data(), tensor.size(), output->mutable_data());
  return absl::OkStatus();
}

}  // namespace onnxd
