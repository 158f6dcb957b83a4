// Fuses the activations, normalizations and rotary embeddings that exporters decompose.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/ops/attention/rotate_halves.h"
#include "engine/ops/elementwise/elementwise.h"
#include "engine/ops/normalization/layer_norm.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"
#include "engine/rewrite/rules/passes.h"

namespace onnxd {
namespace {

using simd::Activation;

Pattern Times(const Pattern& x, double factor) {
  return AnyOf({Op("Mul", x, Number(factor)), Op("Div", x, Number(1 / factor))});
}

Pattern Squared(const Pattern& x) { return AnyOf({Op("Pow", x, Number(2)), Op("Mul", x, x)}); }

// a * b * factor, in any order.
Pattern ProductOf(const Pattern& a, const Pattern& b, double factor) {
  return AnyOf({Times(Op("Mul", a, b), factor), Op("Mul", Times(a, factor), b),
                Op("Mul", a, Times(b, factor))});
}

Rewrite ReplaceWithActivation(std::string_view name, const Capture& x, const Pattern& pattern,
                              std::string_view op_type, const Activation& activation) {
  return {
      .name = name,
      .pattern = pattern,
      .replace =
          [=](const Match& match, GraphPatch& patch) {
            return patch.Add(op_type, MakeActivationOperator(activation), {match[x]});
          },
  };
}

Rewrite FuseGelu() {
  const Capture x("x", DType::kFloat32);
  const Pattern gate = Op("Add", Op("Erf", Times(x, 1 / std::numbers::sqrt2)), Number(1));
  return ReplaceWithActivation("fuse-gelu", x, ProductOf(x, gate, 0.5), "Gelu", Activation::Gelu());
}

Rewrite FuseGeluTanh() {
  constexpr double kCubicTerm = 0.044715;
  const double slope = std::sqrt(2 / std::numbers::pi);
  const Capture x("x", DType::kFloat32);
  const Pattern cubic =
      AnyOf({Times(Op("Pow", x, Number(3)), kCubicTerm), ProductOf(x, Squared(x), kCubicTerm),
             Op("Mul", x, ProductOf(x, x, kCubicTerm))});
  const Pattern argument =
      AnyOf({Times(Op("Add", x, cubic), slope),
             ProductOf(x, Op("Add", Number(1), ProductOf(x, x, kCubicTerm)), slope)});
  const Pattern gate = Op("Add", Op("Tanh", argument), Number(1));
  return ReplaceWithActivation("fuse-gelu-tanh", x, ProductOf(x, gate, 0.5), "FastGelu",
                               Activation::GeluTanh());
}

// With a factor inside the sigmoid, this is CLIP's QuickGelu.
Rewrite FuseSilu() {
  const Capture x("x", DType::kFloat32);
  const Capture scaled("scaled");
  return {
      .name = "fuse-silu",
      .pattern = Op("Mul", x, Op("Sigmoid", AnyOf({x, Op("Mul", x).As(scaled)}))),
      .replace =
          [x, scaled](const Match& match, GraphPatch& patch) {
            const std::optional<Scaling> scaling = ScalingOf(match.graph(), match.node(scaled));
            // In c * sigmoid(c * z), the constant is what matches x.
            if (match[scaled] != kNoValue && !(scaling && scaling->operand == match[x]))
              return kNoValue;
            const Activation silu = Activation::Silu(scaling ? scaling->factor : 1);
            return patch.Add("Swish", MakeActivationOperator(silu), {match[x]});
          },
  };
}

Rewrite FuseHardSwish() {
  const Capture x("x", DType::kFloat32);
  const auto is = [](const Activation& wanted) {
    return [wanted](const GraphEditor& editor, ValueId value) {
      const std::optional<Activation> found = ActivationOf(*editor.Producer(value), editor.graph());
      return found && std::abs(found->alpha - wanted.alpha) < 1e-6f && found->beta == wanted.beta;
    };
  };
  const Pattern sigmoid = Op("HardSigmoid", x).If(is(Activation::HardSigmoid(1.0f / 6, 0.5f)));
  const Pattern relu6 = Op("Clip", Op("Add", x, Number(3))).If(is(Activation::Clip(0, 6)));
  return ReplaceWithActivation("fuse-hard-swish", x,
                               AnyOf({Op("Mul", x, sigmoid), ProductOf(x, relu6, 1.0 / 6)}),
                               "HardSwish", Activation::HardSwish());
}

// The first of a ReduceMean's axes, counted from the back, if they are the last ones and are kept.
std::optional<int64_t> FirstOfTrailingAxes(const GraphEditor& graph, const Node& mean) {
  const auto* keep = FindAttribute<int64_t>(mean.attributes, "keepdims");
  if (keep != nullptr && *keep == 0) return std::nullopt;
  Shape axes = ListOf(graph, mean, "axes", 1).value_or(Shape());
  const ValueInfo& input = graph.info(mean.inputs[0]);
  if (axes.empty() || !input.has_rank) return std::nullopt;
  for (int64_t& axis : axes) axis = axis < 0 ? axis : axis - input.rank();
  std::ranges::sort(axes, std::greater());
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    if (axes[i] != -1 - i) return std::nullopt;
  }
  return axes.back();
}

ValueId AddLayerNorm(const LayerNorm::Options& options, ValueIds inputs, GraphPatch& patch) {
  return patch.Add<LayerNorm>(options.centered ? "LayerNormalization" : "RMSNormalization",
                              std::move(inputs), options);
}

// x / sqrt(mean(x^2) + epsilon).
Rewrite FuseRmsNorm() {
  const Capture x("x", DType::kFloat32);
  const Capture mean("mean");
  const Capture epsilon("epsilon");
  const Pattern variance = Op("Add", Op("ReduceMean", Squared(x)).As(mean), Constant(epsilon));
  const Pattern root = Op("Sqrt", variance);
  const Pattern inverse = AnyOf(
      {Op("Reciprocal", root), Op("Div", Number(1), root), Op("Pow", variance, Number(-0.5))});
  return {
      .name = "fuse-rms-norm",
      .pattern = AnyOf({Op("Div", x, root), Op("Mul", x, inverse)}),
      .replace =
          [=](const Match& match, GraphPatch& patch) {
            const std::optional<int64_t> axis =
                FirstOfTrailingAxes(match.graph(), *match.node(mean));
            const std::optional<double> small = match.graph().Scalar(match[epsilon]);
            if (!axis || !small) return kNoValue;
            return AddLayerNorm({*axis, static_cast<float>(*small), false}, {match[x]}, patch);
          },
  };
}

// PyTorch writes a group normalization as an instance normalization of [N, groups, -1].
Rewrite FuseGroupNorm() {
  const Capture x("x", DType::kFloat32);
  const Capture scale("scale");
  const Capture bias("bias");
  const Capture norm("norm");
  return {
      .name = "fuse-group-norm",
      .pattern = Op(
          "Reshape",
          Op("InstanceNormalization", Op("Reshape", x), Constant(scale), Constant(bias)).As(norm)),
      .replace =
          [=](const Match& match, GraphPatch& patch) {
            const ValueInfo& image = match.info(x);
            const ValueInfo& grouped = match.info(norm);
            const int64_t groups = match.constant(scale)->size();
            if (!SurelySame(image, match.graph().info(match.root().outputs[0])) ||
                image.rank() < 3 || grouped.rank() < 2 || groups == 0 ||
                !SurelyEqual(grouped.dim(0), image.dim(0)) || grouped.dim(1) != groups ||
                image.dim(1) <= 0 || image.dim(1) % groups != 0) {
              return kNoValue;
            }
            const int64_t members = image.dim(1) / groups;
            const auto for_each_channel = [&](const Capture& terms) {
              const ValueId column =
                  patch.AddOnnx("Reshape", {match[terms], patch.Ints(Shape{-1, 1})});
              const ValueId repeated =
                  patch.AddOnnx("Expand", {column, patch.Ints(Shape{groups, members})});
              return patch.AddOnnx("Reshape", {repeated, patch.Ints(Shape{-1})});
            };
            const auto* epsilon = FindAttribute<float>(match.node(norm)->attributes, "epsilon");
            return patch.AddOnnx("GroupNormalization",
                                 {match[x], for_each_channel(scale), for_each_channel(bias)},
                                 {{"num_groups", groups}, {"epsilon", epsilon ? *epsilon : 1e-5f}});
          },
  };
}

// A layer normalization is an RMS normalization of x - mean(x).
Rewrite FuseCentering() {
  const Capture x("x", DType::kFloat32);
  const Capture mean("mean");
  return {
      .name = "fuse-layer-norm",
      .pattern = Op("RMSNormalization", Op("Sub", x, Op("ReduceMean", x).As(mean))),
      .replace =
          [x, mean](const Match& match, GraphPatch& patch) {
            const auto* norm = match.root().As<LayerNorm>();
            if (norm == nullptr ||
                FirstOfTrailingAxes(match.graph(), *match.node(mean)) != norm->options().axis) {
              return kNoValue;
            }
            return AddLayerNorm({norm->options().axis, norm->options().epsilon, true},
                                {match[x], InputOf(match.root(), 1), InputOf(match.root(), 2)},
                                patch);
          },
  };
}

// Fuses a constant scale, and then a constant bias, into the normalization before them.
Rewrite FuseScaleAndBias() {
  const Capture normalized("normalized", DType::kFloat32);
  const Capture term("term");
  const Pattern norm = AnyOf({Op("LayerNormalization"), Op("RMSNormalization")}).As(normalized);
  return {
      .name = "fuse-norm-scale-and-bias",
      .pattern = AnyOf({Op("Mul", norm, Constant(term)), Op("Add", norm, Constant(term))}),
      .replace =
          [normalized, term](const Match& match, GraphPatch& patch) {
            const Node& node = *match.node(normalized);
            const auto* op = node.As<LayerNorm>();
            const size_t input = IsOp(match.root(), "Mul") ? 1 : 2;
            const Dims shape = match.info(normalized).shape;
            const Dims term_shape = match.info(term).shape;
            if (op == nullptr || InputOf(node, input) != kNoValue || InputOf(node, 2) != kNoValue)
              return kNoValue;
            const absl::StatusOr<int> axis = ResolveAxis(op->options().axis, std::ssize(shape));
            if (!axis.ok()) return kNoValue;
            const Dims row = shape.subspan(*axis);
            if (term_shape.size() < row.size() || !SurelySame(term_shape.last(row.size()), row) ||
                ElementCount(term_shape) != ElementCount(row)) {
              return kNoValue;
            }
            ValueIds inputs = {node.inputs[0], InputOf(node, 1), kNoValue};
            inputs[input] = match[term];
            return AddLayerNorm(op->options(), std::move(inputs), patch);
          },
  };
}

// The axis of a reduction, counted from the front, if it has exactly one and keeps it.
std::optional<int> SoleKeptAxis(const GraphEditor& graph, const Node& reduction) {
  const auto* keep = FindAttribute<int64_t>(reduction.attributes, "keepdims");
  const Shape axes = ListOf(graph, reduction, "axes", 1).value_or(Shape());
  const ValueInfo& input = graph.info(reduction.inputs[0]);
  if ((keep != nullptr && *keep == 0) || axes.size() != 1 || !input.has_rank) return std::nullopt;
  const absl::StatusOr<int> axis = ResolveAxis(axes[0], input.rank());
  return axis.ok() ? std::optional(*axis) : std::nullopt;
}

// s - log(sum(exp(s))) for s = x - max(x), as JAX writes it and as ONNX's function body does.
Rewrite FuseLogSoftmax() {
  const Capture x("x");
  const Capture peak("peak");
  const Capture shifted("shifted");
  const Capture sum("sum");
  return {
      .name = "fuse-log-softmax",
      .pattern = Op("Sub", Op("Sub", x, Op("ReduceMax", x).As(peak)).As(shifted),
                    Op("Log", Op("ReduceSum", Op("Exp", shifted)).As(sum))),
      .replace =
          [x, peak, sum](const Match& match, GraphPatch& patch) {
            const std::optional<int> axis = SoleKeptAxis(match.graph(), *match.node(peak));
            if (!axis || axis != SoleKeptAxis(match.graph(), *match.node(sum))) return kNoValue;
            return patch.AddOnnx("LogSoftmax", {match[x]}, {{"axis", int64_t{*axis}}});
          },
  };
}

// Whether a Slice takes the first (0) or second (1) half of the last axis, and all of the others.
bool TakesHalf(const GraphEditor& graph, const Node& slice, int which) {
  const ValueInfo& x = graph.info(slice.inputs[0]);
  const ValueInfo& part = graph.info(slice.outputs[0]);
  if (x.rank() == 0 || part.rank() != x.rank() || !IsKnown(part.dim(-1)) ||
      x.dim(-1) != 2 * part.dim(-1)) {
    return false;
  }
  const int64_t start = which * part.dim(-1);
  const std::optional<Shape> starts = ListOf(graph, slice, "starts", 1);
  const std::optional<Shape> axes = ListOf(graph, slice, "axes", 3);
  return (starts == Shape{start} || starts == Shape{start - x.dim(-1)}) &&
         (axes == Shape{-1} || axes == Shape{x.rank() - 1}) &&
         (InputOf(slice, 4) == kNoValue || ListOf(graph, slice, "steps", 4) == Shape{1});
}

Rewrite FuseRotary() {
  const Capture x("x", DType::kFloat32);
  const Capture cosines("cosines");
  const Capture sines("sines");
  const Capture turned("turned");
  const auto half = [&](int which) {
    return Op("Slice", x).If([which](const GraphEditor& graph, ValueId value) {
      return TakesHalf(graph, *graph.Producer(value), which);
    });
  };
  const Pattern swapped = Op("Concat", Op("Neg", half(1)), half(0)).As(turned);
  return {
      .name = "fuse-rotary",
      .pattern = Op("Add", Op("Mul", swapped, sines), Op("Mul", x, cosines)),
      .replace =
          [=](const Match& match, GraphPatch& patch) {
            const Node& concat = *match.node(turned);
            const auto* axis = FindAttribute<int64_t>(concat.attributes, "axis");
            if (concat.inputs.size() != 2 || axis == nullptr ||
                (*axis != -1 && *axis != match.info(x).rank() - 1) ||
                !match.info(cosines).has_rank || !match.info(sines).has_rank) {
              return kNoValue;
            }
            return patch.Add("RotateHalves", MakeRotateHalves(),
                             {match[x], match[cosines], match[sines]});
          },
  };
}

// The next two rules split off an Add, which costs nothing once it is fused into the matmul before
// it.

Rewrite SplitBiasGelu() {
  const Capture x("x", DType::kFloat32);
  const Capture bias("bias");
  return {
      .name = "split-bias-gelu",
      .pattern =
          AnyOf({Op("com.microsoft.BiasGelu", x, bias), Op("com.microsoft.FastGelu", x, bias)}),
      .replace =
          [x, bias](const Match& match, GraphPatch& patch) {
            const bool exact = match.root().op_type == "BiasGelu";
            return patch.Add(
                exact ? "Gelu" : "FastGelu",
                MakeActivationOperator(exact ? Activation::Gelu() : Activation::GeluTanh()),
                {patch.AddOnnx("Add", {match[x], match[bias]})});
          },
  };
}

Rewrite SplitSkipLayerNorm() {
  const Capture x("x", DType::kFloat32);
  return {
      .name = "split-skip-layer-norm",
      .pattern = AnyOf({Op("com.microsoft.SkipLayerNormalization", x),
                        Op("com.microsoft.SkipSimplifiedLayerNormalization", x)}),
      .replace =
          [x](const Match& match, GraphPatch& patch) {
            const Node& root = match.root();
            const auto* epsilon = FindAttribute<float>(root.attributes, "epsilon");
            if (epsilon == nullptr) return kNoValue;
            for (size_t i = 1; i < root.outputs.size() && i < 3; ++i) {
              if (match.graph().UseCount(root.outputs[i]) > 0) return kNoValue;
            }
            ValueId sum = match[x];
            // The simplified form is an RMS normalization, and has no beta before its bias.
            const bool centered = root.op_type == "SkipLayerNormalization";
            const ValueId beta = centered ? InputOf(root, 3) : kNoValue;
            const ValueId bias = InputOf(root, centered ? 4 : 3);
            if (bias != kNoValue) sum = patch.AddOnnx("Add", {sum, bias});
            sum = patch.AddOnnx("Add", {sum, root.inputs[1]});
            if (root.outputs.size() > 3) patch.Replace(root.outputs[3], sum);
            return AddLayerNorm({.epsilon = *epsilon, .centered = centered},
                                {sum, root.inputs[2], beta}, patch);
          },
  };
}

}  // namespace

void RecognizeFunctions(Graph& graph, const OperatorRegistry& operators) {
  ApplyRewrites(graph, operators,
                {FuseGelu(), FuseGeluTanh(), FuseSilu(), FuseHardSwish(), FuseRmsNorm(),
                 FuseGroupNorm(), FuseCentering(), FuseScaleAndBias(), FuseLogSoftmax(),
                 FuseRotary(), SplitBiasGelu(), SplitSkipLayerNorm()});
}

}  // namespace onnxd
