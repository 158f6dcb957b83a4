#include "engine/ops/normalization/batch_norm.h"

#include <cmath>

#include "engine/kernels/elementwise/scale_shift.h"

namespace onnxd {
namespace {

template <typename T, typename Result>
void Combine(std::span<const Tensor* const, 4> statistics, float epsilon, Result* scale,
             Result* shift) {
  const auto at = [&](int input, int64_t i) -> T {
    const Tensor& values = *statistics[input];
    return values.dtype() == DType::kFloat32 ? values.data<float>()[i] : values.DoubleAt(i);
  };
  for (int64_t i = 0; i < statistics[0]->size(); ++i) {
    scale[i] = at(0, i) / std::sqrt(at(3, i) + epsilon);
    shift[i] = at(1, i) - at(2, i) * scale[i];
  }
}

std::array<const Tensor*, 4> StatisticsOf(const RunContext& run) {
  return {&run.input_tensor(1), &run.input_tensor(2), &run.input_tensor(3), &run.input_tensor(4)};
}

void NormalizeDoubles(AxisSplit split, float epsilon, RunContext& run) {
  auto* scale = run.scratch<double>();
  double* shift = scale + split.size;
  Combine<double>(StatisticsOf(run), epsilon, scale, shift);
  for (int64_t i = 0; i < run.input_tensor(0).size(); ++i) {
    const int64_t c = i / split.inner % split.size;
    run.output<double>(0)[i] = run.input<double>(0)[i] * scale[c] + shift[c];
  }
}

}  // namespace

void BatchNormalization::ToScaleAndShift(std::span<const Tensor* const, 4> statistics, float* scale,
                                         float* shift) const {
  Combine<float>(statistics, options_.epsilon, scale, shift);
}

int64_t BatchNormalization::Channels(const ValueInfo& x) const {
  if (x.rank() == 1) return 1;
  if (!options_.per_channel) return ElementCount(Dims(x.shape).subspan(1));
  return x.dim(options_.layout == Layout::kChannelsLast ? -1 : 1);
}

absl::Status BatchNormalization::Infer(InferContext& ctx) const {
  const ValueInfo& x = ctx.input(0);
  if (x.rank() == 0) return Invalid("the input needs a batch axis, but is a scalar");
  constexpr std::string_view kNames[] = {"", "scale", "B", "the mean", "the variance"};
  for (int i = 1; i <= 4; ++i) {
    if (SurelyDiffer(ctx.input(i).size(), Channels(x))) {
      return Invalid("%s needs one value for each of the %d channels, but is %s", kNames[i],
                     Channels(x), ShapeString(ctx.input(i).shape));
    }
  }
  ctx.set_output(0, x);
  return absl::OkStatus();
}

Kernel BatchNormalization::Prepare(const PrepareContext& ctx) const {
  const ValueInfo& x = ctx.input(0);
  const int64_t channels = Channels(x);
  const int64_t outer = options_.layout == Layout::kChannelsLast ? x.size() / channels : x.dim(0);
  const AxisSplit split = {outer, channels, x.size() / outer / channels};
  return Kernel([this, split](RunContext& run) {
           if (run.input_tensor(0).dtype() == DType::kFloat64) {
             NormalizeDoubles(split, options_.epsilon, run);
             return absl::OkStatus();
           }
           auto* scale = run.scratch<float>();
           float* shift = scale + split.size;
           ToScaleAndShift(StatisticsOf(run), scale, shift);
           simd::ScaleShift(run.input<float>(0), split, scale, shift, options_.activation,
                            run.output<float>(0), run.parallel());
           return absl::OkStatus();
         })
      .WithScratch(2 * channels * ElementSize(x.dtype))
      .MayOverwrite(0);
}

OperatorPtr BatchNormalization::InChannelsLast(const NodeInfo&) const {
  if (options_.layout == Layout::kChannelsLast || !options_.per_channel) return nullptr;
  Options options = options_;
  options.layout = Layout::kChannelsLast;
  return std::make_shared<BatchNormalization>(options);
}

// In NCHW layout, the node may still be folded into a matmul or a convolution before it.
bool BatchNormalization::FuseActivation(const simd::Activation& activation, Node& node) const {
  if (options_.layout != Layout::kChannelsLast) return false;
  Options options = options_;
  options.activation = activation;
  node.op = std::make_shared<BatchNormalization>(options);
  return true;
}

}  // namespace onnxd
