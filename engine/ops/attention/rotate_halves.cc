#include "engine/ops/attention/rotate_halves.h"

#include <array>

#include "engine/kernels/elementwise/rotate_halves.h"
#include "engine/ops/common/strided_offset.h"
#include "engine/ops/elementwise/broadcast_loop.h"
#include "engine/ops/reduction/reduction.h"

namespace onnxd {
namespace {

class RotateHalves final : public Operator {
 public:
  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(kX).shape;
    for (const int i : {kX, kCosines, kSines}) {
      const ValueInfo& input = ctx.input(i);
      if (input.rank() == 0 || !IsKnown(input.dim(-1)) || input.dim(-1) % 2 != 0 ||
          input.dim(-1) != shape.back()) {
        return Invalid("the last axes of the inputs must have one even size");
      }
      ASSIGN_OR_RETURN(shape, Broadcast(shape, input.shape));
    }
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& y = ctx.output(0);
    std::array<Shape, 3> strides;
    for (const int i : {kX, kCosines, kSines}) {
      strides[i] = BroadcastStrides(ctx.input(i).shape, y.rank());
    }
    return [strides, rows = Shape(y.shape.begin(), y.shape.end() - 1),
            split = SplitAt(y.shape, y.rank() - 1)](RunContext& run) {
      const int64_t half = split.size / 2;
      ForEachLine(split, run.parallel(), [&](int64_t row, int64_t first) {
        const auto row_of = [&](Input i) {
          return run.input<float>(i) + StridedOffset(rows, strides[i], row);
        };
        const simd::Angles angles = {row_of(kCosines), row_of(kSines)};
        simd::RotateHalves(row_of(kX), half, angles, {angles.cosines + half, angles.sines + half},
                           run.output<float>(0) + first);
      });
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> axis = ctx.BroadcastBatchAxis();
    return axis && *axis < ctx.output(0).rank() - 1 ? axis : std::nullopt;
  }

 private:
  enum Input : uint8_t { kX, kCosines, kSines };
};

}  // namespace

OperatorPtr MakeRotateHalves() { return std::make_shared<RotateHalves>(); }

}  // namespace onnxd
