// NonZero.
#include <algorithm>

#include "engine/base/work_meter.h"
#include "engine/kernels/elementwise/convert.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

class NonZero final : public Operator {
 public:
  explicit NonZero(NodeReader& /*node*/) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return DType::kInt64;
  }
  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    ctx.set_output_shape(0, Shape{input.has_rank ? input.rank() : kUnknown, kUnknown});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return Kernel(Run).WithScratch(ctx.input(0).size());
  }

 private:
  static absl::Status Run(RunContext& run) {
    const Tensor& input = run.input_tensor(0);
    bool* flags = run.scratch<bool>();
    if (input.dtype() == DType::kString) {
      std::ranges::transform(input.values<std::string>(), flags,
                             [](const std::string& text) { return !text.empty(); });
    } else {
      simd::Convert(input.dtype(), input.data(), input.size(), DType::kBool, flags);
    }
    const int64_t count = std::count(flags, flags + input.size(), true);
    ASSIGN_OR_RETURN(Tensor* const output,
                     run.AllocateOutput(0, DType::kInt64, Shape{input.rank(), count}));
    Shape position(input.rank());
    WorkMeter meter(run.parallel());
    for (int64_t i = 0, found = 0; found < count && !meter.ShouldStop(4); ++i) {
      for (int axis = 0; flags[i] && axis < input.rank(); ++axis) {
        output->mutable_data<int64_t>()[axis * count + found] = position[axis];
      }
      found += flags[i] ? 1 : 0;
      for (int axis = input.rank() - 1; axis >= 0 && ++position[axis] == input.dim(axis); --axis) {
        position[axis] = 0;
      }
    }
    return absl::OkStatus();
  }
};

}  // namespace

void RegisterNonzeroOps(OperatorRegistry& ops) {
  ops.Add({.name = "NonZero",
           .versions = {9, 13},
           .types = kRealTypes | DTypeSet{DType::kString},
           .make = FromNode<NonZero>});
}

}  // namespace onnxd
