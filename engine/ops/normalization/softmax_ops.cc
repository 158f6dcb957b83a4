// Softmax and its relatives, and the losses that are built on it.
#include "engine/ops/normalization/softmax.h"

#include <cmath>

#include "engine/base/work_meter.h"
#include "engine/graph/operator_registry.h"
#include "engine/kernels/reduction/reduce.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/reduction/reduction.h"

namespace onnxd {
namespace {

using Kind = Softmax::Kind;

template <typename T>
void SoftmaxLine(Kind kind, const T* in, int64_t size, int64_t stride, T* out, WorkMeter meter) {
  const int64_t end = size * stride;
  int64_t largest = 0;
  for (int64_t i = 0; i < end; i += stride) largest = in[i] > in[largest] ? i : largest;
  const T peak = in[largest];
  // The maximum's own term, 1, stays out of the sum, where it would round the small ones away.
  T others = 0;
  for (int64_t i = 0; i < end && kind != Kind::kHard; i += stride) {
    if (meter.ShouldStop(8)) return;
    others += std::exp(in[i] - peak) - (i == largest ? 1 : 0);
  }
  const T sum = 1 + others;
  const T log_sum = std::log1p(others);
  for (int64_t i = 0; i < end && !meter.ShouldStop(8); i += stride) {
    out[i] = kind == Kind::kHard    ? static_cast<T>(i == largest)
             : kind == Kind::kPlain ? std::exp(in[i] - peak) / sum
                                    : in[i] - peak - log_sum;
  }
}

template <typename T>
void SoftmaxOver(Kind kind, const AxisSplit& split, const T* in, T* out, Parallel& parallel) {
  if constexpr (std::is_same_v<T, float>) {
    if (kind != Kind::kHard) {
      const bool logarithm = kind == Kind::kLogarithm;
      return ForEachRunOfLines(
          split, parallel, [&](int64_t /*line*/, int64_t first, int64_t count) {
            if (split.inner == 1) {
              simd::SoftmaxRows(in + first, count, split.size, logarithm, out + first);
            } else {
              simd::SoftmaxColumns(in + first, split.size, split.inner, count, logarithm,
                                   out + first);
            }
          });
    }
  }
  ForEachLine(split, parallel, [&](int64_t /*line*/, int64_t first) {
    SoftmaxLine(kind, in + first, split.size, split.inner, out + first, WorkMeter(parallel));
  });
}

// NegativeLogLikelihoodLoss, and SoftmaxCrossEntropyLoss, which first takes a LogSoftmax.
class Loss final : public Operator {
 public:
  Loss(bool from_scores, NodeReader& node)
      : from_scores_(from_scores),
        summary_(node.Choice<Summary>(
            "reduction",
            {{"mean", Summary::kMean}, {"sum", Summary::kSum}, {"none", Summary::kNone}})) {
    if (node.Has("ignore_index")) ignored_ = node.Int("ignore_index");
  }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& scores = ctx.input(0);
    if (scores.rank() < 2) return Invalid("the input needs a batch axis and a class axis");
    Shape labels = scores.shape;
    labels.erase(labels.begin() + 1);
    if (!std::ranges::equal(labels, ctx.input(1).shape, std::not_fn(SurelyDiffer))) {
      return Invalid("the labels must have shape %s, but have %s", ShapeString(labels),
                     ShapeString(ctx.input(1).shape));
    }
    if (ctx.has_input(2) && SurelyDiffer(ctx.input(2).size(), scores.dim(1))) {
      return Invalid("there are %d classes, but %d weights", scores.dim(1), ctx.input(2).size());
    }
    ctx.set_output_shape(0, summary_ == Summary::kNone ? labels : Shape());
    ctx.set_output_shape(1, scores.shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& scores = ctx.input(0);
    Kernel kernel = FloatTypes::Visit(scores.dtype, [&]<typename T>() -> Kernel {
      return
          [this, split = SplitAt(scores.shape, 1)](RunContext& run) { return Run<T>(split, run); };
    });
    const bool needs_scratch = from_scores_ && !ctx.has_output(1);
    return std::move(kernel).WithScratch(needs_scratch ? scores.size() * ElementSize(scores.dtype)
                                                       : 0);
  }

 private:
  enum class Summary : uint8_t { kMean, kSum, kNone };

  template <typename T>
  absl::Status Run(const AxisSplit& split, RunContext& run) const {
    const T* logarithms = run.input<T>(0);
    if (from_scores_ && split.size > 0) {
      T* computed = run.has_output(1) ? run.output<T>(1) : run.scratch<T>();
      SoftmaxOver(Kind::kLogarithm, split, logarithms, computed, run.parallel());
      logarithms = computed;
    }
    const Tensor& labels = run.input_tensor(1);
    const T* weights = run.input<T>(2);
    T* out = run.output<T>(0);
    double total = 0;
    double total_weight = 0;
    WorkMeter meter(run.parallel());
    for (int64_t i = 0; i < labels.size() && !meter.ShouldStop(8); ++i) {
      const int64_t label = labels.IntAt(i);
      T loss = 0;
      if (label != ignored_) {
        if (label < 0 || label >= split.size) {
          return Invalid("label %d is outside [0, %d]", label, split.size - 1);
        }
        const T weight = weights != nullptr ? weights[label] : 1;
        loss = -weight *
               logarithms[(i / split.inner * split.size + label) * split.inner + i % split.inner];
        total_weight += weight;
      }
      total += loss;
      if (summary_ == Summary::kNone) out[i] = loss;
    }
    if (summary_ != Summary::kNone) {
      *out = static_cast<T>(summary_ == Summary::kMean ? total / total_weight : total);
    }
    return absl::OkStatus();
  }

  bool from_scores_;
  Summary summary_;
  std::optional<int64_t> ignored_;
};

template <Kind kKind>
OperatorOr MakeSoftmax(NodeReader& node) {
  return std::make_shared<Softmax>(kKind, node.Int("axis"), node.version() < 13);
}

template <bool kFromScores>
OperatorOr MakeLoss(NodeReader& node) {
  return std::make_shared<Loss>(kFromScores, node);
}

}  // namespace

absl::Status Softmax::Infer(InferContext& ctx) const {
  ctx.set_output_shape(0, ctx.input(0).shape);
  return ResolveAxis(axis_, ctx.input(0).rank()).status();
}

Kernel Softmax::Prepare(const PrepareContext& ctx) const {
  const ValueInfo& x = ctx.input(0);
  AxisSplit split = SplitAt(x.shape, *ResolveAxis(axis_, x.rank()));
  if (to_end_) split = {split.outer, split.size * split.inner, 1};
  Kernel kernel = FloatTypes::Visit(x.dtype, [&]<typename T>() -> Kernel {
    return [this, split](RunContext& run) {
      SoftmaxOver(kind_, split, run.input<T>(0), run.output<T>(0), run.parallel());
      return absl::OkStatus();
    };
  });
  return std::move(kernel).MayOverwrite(0);
}

std::optional<int> Softmax::BatchAxis(const BatchContext& ctx, int /*output*/) const {
  const int axis = *ResolveAxis(axis_, ctx.input(0).rank());
  const std::optional<int> rows = ctx.SoleBatchAxis(0);
  return rows && (*rows < axis || (*rows > axis && !to_end_)) ? rows : std::nullopt;
}

void RegisterSoftmaxOps(OperatorRegistry& ops) {
  const auto add = [&ops](std::string_view name, std::vector<int> versions,
                          OperatorOr (*make)(NodeReader&)) {
    ops.Add(
        {.name = name, .versions = std::move(versions), .types = FloatTypes::kSet, .make = make});
  };
  add("Softmax", {1, 11, 13}, MakeSoftmax<Kind::kPlain>);
  add("LogSoftmax", {1, 11, 13}, MakeSoftmax<Kind::kLogarithm>);
  add("Hardmax", {1, 11, 13}, MakeSoftmax<Kind::kHard>);
  add("NegativeLogLikelihoodLoss", {12, 13, 22}, MakeLoss<false>);
  add("SoftmaxCrossEntropyLoss", {12, 13}, MakeLoss<true>);
}

}  // namespace onnxd
