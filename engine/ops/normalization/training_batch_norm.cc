#include "engine/ops/normalization/training_batch_norm.h"

#include <cmath>

#include "engine/kernels/elementwise/convert.h"

namespace onnxd {
namespace {

enum Input : uint8_t { kX, kScale, kBias, kMean, kVariance };
enum Output : uint8_t { kY, kRunningMean, kRunningVariance, kBatchMean, kBatchVariance };

constexpr int64_t kElementsPerTask = 8192;

// The statistics may have another float type than the input.
void StoreStatistic(RunContext& run, Output output, int64_t channel, double value) {
  if (!run.has_output(output)) return;
  Tensor& to = run.output_tensor(output);
  simd::Convert(DType::kFloat64, &value, 1, to.dtype(),
                to.mutable_data() + channel * ElementSize(to.dtype()));
}

}  // namespace

DType TrainingBatchNormalization::OutputType(const NodeInfo& node, int output) const {
  return node.input(output == kY ? kX : kMean).dtype;
}

absl::Status TrainingBatchNormalization::Infer(InferContext& ctx) const {
  RETURN_IF_ERROR(inference_.Infer(ctx));
  for (int i = kRunningMean; i < ctx.num_outputs(); ++i) {
    ctx.set_output_shape(i, ctx.input(kMean).shape);
  }
  return absl::OkStatus();
}

template <typename T>
void TrainingBatchNormalization::NormalizeChannel(AxisSplit split, int64_t channel,
                                                  RunContext& run) const {
  const auto for_each_element = [&](auto visit) {
    for (int64_t sample = 0; split.inner > 0 && sample < split.outer; ++sample) {
      const int64_t first = (sample * split.size + channel) * split.inner;
      for (int64_t i = first; i < first + split.inner; ++i) visit(i);
    }
  };
  const T* x = run.input<T>(kX);
  const auto count = static_cast<double>(split.outer * split.inner);
  double mean = 0;
  for_each_element([&](int64_t i) { mean += x[i]; });
  mean /= count;
  double variance = 0;
  for_each_element([&](int64_t i) { variance += (x[i] - mean) * (x[i] - mean); });
  variance /= count;

  const auto parameter = [&](Input input) { return run.input_tensor(input).DoubleAt(channel); };
  const double scale = parameter(kScale) / std::sqrt(variance + inference_.options().epsilon);
  const double bias = parameter(kBias);
  T* y = run.output<T>(kY);
  for_each_element([&](int64_t i) { y[i] = static_cast<T>((x[i] - mean) * scale + bias); });

  const auto updated = [&](Input running, double current) {
    return parameter(running) * momentum_ + current * (1 - momentum_);
  };
  StoreStatistic(run, kRunningMean, channel, updated(kMean, mean));
  StoreStatistic(run, kRunningVariance, channel, updated(kVariance, variance));
  StoreStatistic(run, kBatchMean, channel, mean);
  StoreStatistic(run, kBatchVariance, channel, variance);
}

Kernel TrainingBatchNormalization::Prepare(const PrepareContext& ctx) const {
  const ValueInfo& x = ctx.input(kX);
  const int64_t channels = ctx.input(kMean).size();
  const AxisSplit split = {x.dim(0), channels, x.size() == 0 ? 0 : x.size() / x.dim(0) / channels};
  const auto normalize = TypeList<float, double>::Visit(
      x.dtype, []<typename T>() { return &TrainingBatchNormalization::NormalizeChannel<T>; });
  return [this, split, normalize](RunContext& run) {
    const int64_t grain = kElementsPerTask / (split.outer * split.inner + 1);
    run.parallel().ForRanges(split.size, grain, [&](int64_t begin, int64_t end, int) {
      for (int64_t channel = begin; channel < end; ++channel) {
        (this->*normalize)(split, channel, run);
      }
    });
    return absl::OkStatus();
  };
}

}  // namespace onnxd
