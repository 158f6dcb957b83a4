// BatchNormalization and LRN.
#include <algorithm>
#include <cmath>

#include "engine/base/work_meter.h"
#include "engine/graph/operator_registry.h"
#include "engine/ops/normalization/batch_norm.h"
#include "engine/ops/normalization/training_batch_norm.h"

namespace onnxd {
namespace {

OperatorOr MakeBatchNormalization(NodeReader& node) {
  node.Ignore("is_test");
  const float momentum = node.Float("momentum");
  const BatchNormalization::Options options = {.epsilon = node.Float("epsilon"),
                                               .per_channel = node.Bool("spatial", true)};
  bool gives_statistics = false;
  for (int i = 1; i < node.num_outputs(); ++i) gives_statistics |= node.has_output(i);
  // Before opset 14 the number of outputs distinguishes training from inference.
  if (node.Bool("training_mode", gives_statistics)) {
    return std::make_shared<TrainingBatchNormalization>(options, momentum);
  }
  if (gives_statistics) {
    return Invalid("the running mean and variance are outputs only if training_mode is 1");
  }
  return std::make_shared<BatchNormalization>(options);
}

class Lrn final : public ImageOperator {
 public:
  struct Options {
    int64_t size;
    float alpha;
    float beta;
    float bias;
    Layout layout = Layout::kChannelsFirst;
  };

  explicit Lrn(Options options) : options_(options) {}

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckIsImage(ctx.input(0)));
    ctx.set_output(0, ctx.input(0));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    const int axis = options_.layout == Layout::kChannelsLast ? x.rank() - 1 : 1;
    return TypeList<float, double>::Visit(
        x.dtype, [&]<typename T>() { return Normalize<T>(SplitAt(x.shape, axis)); });
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int) const override {
    return BatchAxisOfImages(ctx);
  }

  OperatorPtr InChannelsLast(const NodeInfo&) const override {
    if (options_.layout == Layout::kChannelsLast) return nullptr;
    Options options = options_;
    options.layout = Layout::kChannelsLast;
    return std::make_shared<Lrn>(options);
  }

 private:
  template <typename T>
  Kernel Normalize(AxisSplit split) const {
    return [this, split](RunContext& run) {
      const int64_t count = split.outer * split.inner;
      run.parallel().ForRanges(count, 1024 / split.size, [&](int64_t begin, int64_t end, int) {
        WorkMeter meter(run.parallel());
        for (int64_t i = begin; i < end && !meter.ShouldStop(1); ++i) {
          const int64_t at = i / split.inner * split.size * split.inner + i % split.inner;
          NormalizePixel(run.input<T>(0) + at, split, meter, run.output<T>(0) + at);
        }
      });
      return run.CheckInterrupt();
    };
  }

  template <typename T>
  void NormalizePixel(const T* in, AxisSplit split, WorkMeter& meter, T* out) const {
    const T factor = options_.alpha / static_cast<T>(options_.size);
    const int64_t window = std::min(options_.size, split.size);
    for (int64_t c = 0; c < split.size && !meter.ShouldStop(window); ++c) {
      const int64_t last = std::min(c + options_.size / 2, split.size - 1);
      T squares = 0;
      for (int64_t i = std::max<int64_t>(c - (options_.size - 1) / 2, 0); i <= last; ++i) {
        squares += in[i * split.inner] * in[i * split.inner];
      }
      const T base = options_.bias + factor * squares;
      // Nearly every model has the default exponent, for which two square roots are much faster.
      const T divisor = options_.beta == 0.75f ? std::sqrt(base * std::sqrt(base))
                                               : std::pow(base, T{options_.beta});
      out[c * split.inner] = in[c * split.inner] / divisor;
    }
  }

  Options options_;
};

OperatorOr MakeLrn(NodeReader& node) {
  const Lrn::Options options = {node.Int("size"), node.Float("alpha"), node.Float("beta"),
                                node.Float("bias")};
  if (options.size < 1) return Invalid("size must be at least 1, but is %d", options.size);
  return std::make_shared<Lrn>(options);
}

}  // namespace

void RegisterBatchNormLrnOps(OperatorRegistry& ops) {
  ops.Add(
      {.name = "BatchNormalization",
       .versions = {1, 6, 7, 9, 14, 15},
       .types = {DType::kFloat32, DType::kFloat64},
       .make = MakeBatchNormalization,
       .note =
           "With training_mode it uses the statistics of the batch, so requests are not batched."});
  ops.Add({.name = "LRN",
           .versions = {1, 13},
           .types = {DType::kFloat32, DType::kFloat64},
           .make = MakeLrn});
}

}  // namespace onnxd
