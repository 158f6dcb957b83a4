// com.microsoft's DynamicTimeWarping, with which Whisper aligns its tokens with the audio.
#include "engine/base/work_meter.h"
#include "engine/kernels/common/scratch.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

// Finds the cheapest path through a matrix of costs, from its first corner to its last. The output
// is [2, length]: the rows of the path's points, and their columns.
class DynamicTimeWarping final : public Operator {
 public:
  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return DType::kInt32;
  }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& costs = ctx.input(0);
    if (costs.rank() != 2 && (costs.rank() != 3 || SurelyDiffer(costs.dim(0), 1))) {
      return Invalid("the input must be [M,N] or [1,M,N], but is %s", ShapeString(costs.shape));
    }
    ctx.set_output_shape(0, Shape{2, costs.size() == 0 ? 0 : kUnknown});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Scratch sizes(ctx.input(0).dim(-2), ctx.input(0).dim(-1), nullptr);
    Kernel kernel = Run;
    kernel.scratch_bytes = sizes.layout.bytes();
    return kernel;
  }

 private:
  // How the cheapest path reaches a point.
  enum class Step : uint8_t { kDiagonal, kDown, kRight };

  struct Scratch {
    Scratch(int64_t rows, int64_t columns, std::byte* memory)
        : layout(memory),
          steps(layout.Take<Step>(rows * columns)),
          totals(layout.Take<float>(columns)),
          path(layout.Take<int64_t>(rows + columns)) {}

    simd::ScratchLayout layout;
    Step* steps;
    // The cost of reaching each point of the latest row.
    float* totals;
    // Offsets in the matrix, from the end of the path backwards.
    int64_t* path;
  };

  // False if the run was interrupted.
  static bool FindSteps(const float* costs, int64_t rows, int64_t columns, const Scratch& scratch,
                        WorkMeter meter) {
    std::fill_n(scratch.totals, columns, kTop<float>);
    for (int64_t row = 0; row < rows; ++row) {
      if (meter.ShouldStop(4 * columns)) return false;
      float diagonal = row == 0 ? 0 : kTop<float>;
      float left = kTop<float>;
      for (int64_t column = 0; column < columns; ++column) {
        const float above = scratch.totals[column];
        // Every tie steps right, as in Whisper's own code.
        const Step step = diagonal < above && diagonal < left ? Step::kDiagonal
                          : above < diagonal && above < left  ? Step::kDown
                                                              : Step::kRight;
        const float before = step == Step::kDiagonal ? diagonal
                             : step == Step::kDown   ? above
                                                     : left;
        scratch.steps[row * columns + column] = step;
        left = scratch.totals[column] = before + costs[row * columns + column];
        diagonal = above;
      }
    }
    return true;
  }

  static absl::Status Run(RunContext& run) {
    const int64_t rows = run.input_tensor(0).dim(-2);
    const int64_t columns = run.input_tensor(0).dim(-1);
    const Scratch scratch(rows, columns, run.scratch());
    if (!FindSteps(run.input<float>(0), rows, columns, scratch, WorkMeter(run.parallel()))) {
      return run.CheckInterrupt();
    }
    int64_t length = 0;
    for (int64_t row = rows - 1, column = columns - 1; row >= 0 && column >= 0;) {
      const Step step = scratch.steps[row * columns + column];
      scratch.path[length++] = row * columns + column;
      if (step != Step::kRight) --row;
      if (step != Step::kDown) --column;
    }
    ASSIGN_OR_RETURN(Tensor* const output, run.AllocateOutput(0, DType::kInt32, Shape{2, length}));
    for (int64_t i = 0; i < length; ++i) {
      const int64_t offset = scratch.path[length - 1 - i];
      output->mutable_data<int32_t>()[i] = static_cast<int32_t>(offset / columns);
      output->mutable_data<int32_t>()[length + i] = static_cast<int32_t>(offset % columns);
    }
    return absl::OkStatus();
  }
};

}  // namespace

void RegisterTimeWarpingOps(OperatorRegistry& ops) {
  ops.Add(
      {.name = "DynamicTimeWarping",
       .domain = kMicrosoftDomain,
       .versions = {1},
       .types = {DType::kFloat32},
       .make = [](NodeReader&) -> OperatorOr { return std::make_shared<DynamicTimeWarping>(); }});
}

}  // namespace onnxd
