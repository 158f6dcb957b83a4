// Normalizations by statistics of the input itself.
#include <cmath>

#include "engine/base/memory.h"
#include "engine/graph/operator_registry.h"
#include "engine/ops/common/numbers.h"
#include "engine/ops/elementwise/broadcast_loop.h"
#include "engine/ops/image/layout.h"
#include "engine/ops/normalization/group_norm.h"
#include "engine/ops/normalization/layer_norm.h"
#include "engine/ops/reduction/reduction.h"

namespace onnxd {

simd::Moments<double> MomentsOf(const double* in, int64_t size, bool centered) {
  const auto count = static_cast<double>(size);
  const double mean = centered ? std::accumulate(in, in + size, 0.0) / count : 0;
  double squares = 0;
  for (int64_t i = 0; i < size; ++i) squares += (in[i] - mean) * (in[i] - mean);
  return {mean, squares / count};
}

void Rescale(const double* in, int64_t size, const simd::Rescaling<double>& rescaling,
             double* out) {
  for (int64_t i = 0; i < size; ++i) {
    out[i] = (in[i] - rescaling.mean) * rescaling.factor + rescaling.shift;
    if (rescaling.scale != nullptr) out[i] *= rescaling.scale[i];
    if (rescaling.bias != nullptr) out[i] += rescaling.bias[i];
  }
}

DType LayerNorm::OutputType(const NodeInfo& node, int output) const {
  return output == 0 ? node.input(0).dtype : DType::kFloat32;
}

absl::Status LayerNorm::Infer(InferContext& ctx) const {
  const ValueInfo& x = ctx.input(0);
  ASSIGN_OR_RETURN(const int axis, ResolveAxis(options_.axis, x.rank()));
  for (const int i : {1, 2}) {
    if (!ctx.has_input(i)) continue;
    const std::string_view name = i == 1 ? "the scale" : "the bias";
    if (ctx.input(i).dtype != x.dtype) return Unsupported("%s must have the input's type", name);
    RETURN_IF_ERROR(CheckBroadcastsTo(name, ctx.input(i).shape, x.shape));
  }
  ctx.set_output_shape(0, x.shape);
  Shape statistics = x.shape;
  std::fill(statistics.begin() + axis, statistics.end(), 1);
  ctx.set_output_shape(1, statistics);
  ctx.set_output_shape(2, statistics);
  return absl::OkStatus();
}

template <typename T>
Kernel LayerNorm::PrepareFor(const PrepareContext& ctx) const {
  const ValueInfo& x = ctx.input(0);
  const int axis = *ResolveAxis(options_.axis, x.rank());
  const Dims normalized = Dims(x.shape).subspan(axis);
  const AxisSplit split = {ElementCount(Dims(x.shape).first(axis)), ElementCount(normalized), 1};
  // A scale or bias that is not simply one row is applied afterwards in a separate pass.
  const auto is_one_row = [&](int i) {
    if (!ctx.has_input(i)) return true;
    const Dims shape = ctx.input(i).shape;
    return ctx.input(i).size() == split.size &&
           ElementCount(shape.last(std::min(shape.size(), normalized.size()))) == split.size;
  };
  const bool one_pass = is_one_row(1) && is_one_row(2);
  std::vector<std::pair<int, BroadcastLoop>> later_passes;
  for (const int i : {1, 2}) {
    if (!one_pass && ctx.has_input(i))
      later_passes.emplace_back(i, BroadcastLoop(x, {x, ctx.input(i)}));
  }
  return [this, split, one_pass, later_passes](RunContext& run) {
    const T* in = run.input<T>(0);
    T* out = run.output<T>(0);
    const T* scale = one_pass ? run.input<T>(1) : nullptr;
    const T* bias = one_pass ? run.input<T>(2) : nullptr;
    float* means = options_.centered ? run.output<float>(1) : nullptr;
    float* factors = run.output<float>(options_.centered ? 2 : 1);
    ForEachLine(split, run.parallel(), [&](int64_t row, int64_t first) {
      auto rescaling = Standardizing(in + first, split.size, options_.centered, options_.epsilon);
      rescaling.scale = scale;
      rescaling.bias = bias;
      Rescale(in + first, split.size, rescaling, out + first);
      if (means != nullptr) means[row] = static_cast<float>(rescaling.mean);
      if (factors != nullptr) factors[row] = static_cast<float>(rescaling.factor);
    });
    for (const auto& [input, loop] : later_passes) {
      loop.Run({out, run.input<T>(input)}, out, run.parallel(),
               [is_scale = input == 1](const simd::ElementBlock& block) {
                 ForEachPair<T, T>(block,
                                   [is_scale](T a, T b) { return is_scale ? a * b : a + b; });
               });
    }
    return absl::OkStatus();
  };
}

Kernel LayerNorm::Prepare(const PrepareContext& ctx) const {
  Kernel kernel =
      ctx.input(0).dtype == DType::kFloat32 ? PrepareFor<float>(ctx) : PrepareFor<double>(ctx);
  return std::move(kernel).MayOverwrite(0);
}

std::optional<int> LayerNorm::BatchAxis(const BatchContext& ctx, int /*output*/) const {
  if (!ctx.has_output(0) || !ctx.SoleBatchAxis(0)) return std::nullopt;
  const std::optional<int> rows = ctx.BroadcastBatchAxis();
  return rows && *rows < *ResolveAxis(options_.axis, ctx.input(0).rank()) ? rows : std::nullopt;
}

namespace {

// GroupNormalization, and InstanceNormalization, whose groups have one channel each.
class GroupNorm final : public ImageOperator {
 public:
  static constexpr int64_t kEveryChannel = 0;

  GroupNorm(int64_t groups, float epsilon, bool scales_groups)
      : groups_(groups), epsilon_(epsilon), scales_groups_(scales_groups) {}

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    if (x.rank() < 2) return Invalid("the input needs a batch axis and a channel axis");
    if (groups_ != kEveryChannel && IsKnown(x.dim(1)) && x.dim(1) % groups_ != 0) {
      return Invalid("%d channels cannot be cut into %d groups", x.dim(1), groups_);
    }
    const int64_t expected = scales_groups_ ? groups_ : x.dim(1);
    for (const int i : {1, 2}) {
      if (!SurelyDiffer(ctx.input(i).size(), expected)) continue;
      return Invalid("the %s needs %d elements, one for each %s, but has %d",
                     i == 1 ? "scale" : "bias", expected, scales_groups_ ? "group" : "channel",
                     ctx.input(i).size());
    }
    ctx.set_output_shape(0, x.shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    Kernel kernel = FloatTypes::Visit(ctx.input(0).dtype, [&]<typename T>() -> Kernel {
      return [this, split = SplitAt(ctx.input(0).shape, 1)](RunContext& run) {
        Run<T>(split, run);
        return absl::OkStatus();
      };
    });
    return std::move(kernel).MayOverwrite(0);
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.SoleBatchAxis(0) == 0 ? std::optional(0) : std::nullopt;
  }

  OperatorPtr InChannelsLast(const NodeInfo& node) const override {
    const ValueInfo& x = node.input(0);
    if (scales_groups_ || !HasVectorsOfChannels(x)) return nullptr;
    return std::make_shared<ChannelsLastGroupNorm>(groups_ == kEveryChannel ? x.dim(1) : groups_,
                                                   epsilon_);
  }

 private:
  template <typename T>
  void Run(const AxisSplit& channels, RunContext& run) const {
    const int64_t groups = groups_ == kEveryChannel ? channels.size : groups_;
    const int64_t members = channels.size / groups;
    const AxisSplit split = {channels.outer * groups, members * channels.inner, 1};
    const T* in = run.input<T>(0);
    const T* scale = run.input<T>(1);
    const T* bias = run.input<T>(2);
    T* out = run.output<T>(0);
    ForEachLine(split, run.parallel(), [&](int64_t line, int64_t first) {
      const simd::Rescaling<T> standard = Standardizing(in + first, split.size, true, epsilon_);
      for (int64_t member = 0; member < members; ++member, first += channels.inner) {
        const int64_t i = scales_groups_ ? line % groups : line % groups * members + member;
        const simd::Rescaling<T> rescaling = {standard.mean, standard.factor * scale[i], bias[i]};
        Rescale(in + first, channels.inner, rescaling, out + first);
      }
    });
  }

  int64_t groups_;
  float epsilon_;
  bool scales_groups_;
};

// Divides by a norm over some axes, after subtracting the mean if `centered`: LpNormalization and
// MeanVarianceNormalization, which adds `epsilon` to the standard deviation. An empty list of axes
// means all axes.
class DivideByNorm final : public Operator {
 public:
  DivideByNorm(std::vector<int64_t> axes, Reducer norm, bool centered, double epsilon = 0)
      : axes_(std::move(axes)), norm_(norm), centered_(centered), epsilon_(epsilon) {}

  absl::Status Infer(InferContext& ctx) const override {
    ctx.set_output_shape(0, ctx.input(0).shape);
    return Reduced(ctx.input(0).rank()).status();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return FloatTypes::Visit(ctx.input(0).dtype,
                             [&]<typename T>() { return PrepareFor<T>(ctx.input(0)); });
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> rows = ctx.SoleBatchAxis(0);
    return rows && !(*Reduced(ctx.input(0).rank()))[*rows] ? rows : std::nullopt;
  }

 private:
  absl::StatusOr<AxisSet> Reduced(int rank) const {
    return axes_.empty() ? AxisSet(rank, true) : AxisSetOf(axes_, rank);
  }

  template <typename T>
  Kernel PrepareFor(const ValueInfo& x) const {
    const AxisSet reduced = *Reduced(x.rank());
    Shape kept = x.shape;
    for (int axis = 0; axis < x.rank(); ++axis) kept[axis] = reduced[axis] ? 1 : kept[axis];
    const Reduction mean(Reducer::kMean, x.dtype, x.shape, reduced);
    const Reduction norm(norm_, x.dtype, x.shape, reduced);
    const BroadcastLoop loop(x, {x, {x.dtype, kept}});
    const int64_t count = ElementCount(kept);
    const int64_t statistics_bytes = RoundUp(count * sizeof(T), kAlignment);
    const T root_of_size = std::sqrt(static_cast<T>(x.size()) / static_cast<T>(count));
    Kernel kernel = [=, this](RunContext& run) {
      const T* in = run.input<T>(0);
      T* out = run.output<T>(0);
      T* statistics = run.scratch<T>();
      if (centered_) {
        mean.Run(in, statistics, run.scratch() + statistics_bytes, run.parallel());
        loop.Run({in, statistics}, out, run.parallel(),
                 [](const simd::ElementBlock& block) { ForEachPair<T, T>(block, std::minus()); });
        in = out;
      }
      norm.Run(in, statistics, run.scratch() + statistics_bytes, run.parallel());
      for (T& divisor : std::span(statistics, count)) {
        if (centered_) divisor = divisor / root_of_size + static_cast<T>(epsilon_);
        if (!centered_ && divisor == 0) divisor = 1;
      }
      loop.Run({in, statistics}, out, run.parallel(), [](const simd::ElementBlock& block) {
        if constexpr (std::is_same_v<T, float>) return simd::Binary(simd::BinaryKind::kDiv, block);
        ForEachPair<T, T>(block, std::divides());
      });
      return absl::OkStatus();
    };
    return std::move(kernel).WithScratch(statistics_bytes + norm.scratch_bytes());
  }

  std::vector<int64_t> axes_;
  Reducer norm_;
  bool centered_;
  double epsilon_;
};

template <bool kCentered>
OperatorOr MakeLayerNorm(NodeReader& node) {
  // stash_type asks for a minimum precision, which is met, and is the type of the statistics
  // outputs.
  if (node.Int("stash_type", 1) != 1 && (node.has_output(1) || node.has_output(2))) {
    return Unsupported("the mean and the deviation can only be float32, so stash_type must be 1");
  }
  return std::make_shared<LayerNorm>(
      LayerNorm::Options{node.Int("axis", -1), node.Float("epsilon", 1e-5f), kCentered});
}

OperatorOr MakeInstanceNorm(NodeReader& node) {
  return std::make_shared<GroupNorm>(GroupNorm::kEveryChannel, node.Float("epsilon"), false);
}

OperatorOr MakeGroupNorm(NodeReader& node) {
  node.Ignore("stash_type");
  const int64_t groups = node.Int("num_groups");
  const float epsilon = node.Float("epsilon");
  if (groups < 1) return Invalid("num_groups must be at least 1, but is %d", groups);
  // Until opset 21, the scale and the bias had one element for each group.
  return std::make_shared<GroupNorm>(groups, epsilon, node.version() < 21);
}

OperatorOr MakeLpNorm(NodeReader& node) {
  const std::vector<int64_t> axes = {node.Int("axis")};
  const int64_t p = node.Int("p");
  if (p != 1 && p != 2) return Invalid("p must be 1 or 2, but is %d", p);
  return std::make_shared<DivideByNorm>(axes, p == 1 ? Reducer::kL1 : Reducer::kL2, false);
}

OperatorOr MakeMeanVarianceNorm(NodeReader& node) {
  return std::make_shared<DivideByNorm>(node.Ints("axes"), Reducer::kL2, true,
                                        node.Float("epsilon", 1e-9f));
}

}  // namespace

void RegisterNormalizationOps(OperatorRegistry& ops) {
  const auto add = [&ops](std::string_view name, std::vector<int> versions,
                          OperatorOr (*make)(NodeReader&)) {
    ops.Add(
        {.name = name, .versions = std::move(versions), .types = FloatTypes::kSet, .make = make});
  };
  add("LayerNormalization", {17}, MakeLayerNorm<true>);
  add("RMSNormalization", {23}, MakeLayerNorm<false>);
  add("InstanceNormalization", {1, 6, 22}, MakeInstanceNorm);
  add("GroupNormalization", {18, 21}, MakeGroupNorm);
  add("LpNormalization", {1, 22}, MakeLpNorm);
  add("MeanVarianceNormalization", {9, 13, 29}, MakeMeanVarianceNorm);

  // ONNX Runtime's optimizer writes these into the default domain, whatever the opset.
  ops.Add({.name = "LayerNormalization",
           .versions = {1},
           .types = FloatTypes::kSet,
           .min_inputs = 2,
           .max_inputs = 3,
           .max_outputs = 3,
           .make = MakeLayerNorm<true>,
           .note = "Before opset 17, as ONNX Runtime defines it."});
  ops.Add({.name = "SimplifiedLayerNormalization",
           .versions = {1},
           .types = FloatTypes::kSet,
           .min_inputs = 2,
           .max_inputs = 2,
           .max_outputs = 2,
           .make = MakeLayerNorm<false>,
           .note = "As ONNX Runtime defines it."});
}

}  // namespace onnxd
