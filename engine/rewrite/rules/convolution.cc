#include "engine/rewrite/rules/passes.h"

#include <algorithm>

#include "engine/ops/conv/convolution.h"
#include "engine/ops/normalization/batch_norm.h"
#include "engine/ops/normalization/group_norm.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"
#include "engine/rewrite/rules/epilogue.h"
#include "engine/rewrite/rules/pointwise.h"

namespace onnxd {
namespace {

using enum Convolution::Input;

// The channels-last node of class T that computes `value`, if more can be fused into it.
template <typename T>
const Node* ChannelsLastProducer(const GraphEditor& graph, ValueId value) {
  const Node* node = FusableProducer(graph, value, IsAnyOf<T>);
  return node != nullptr && node->As<T>()->options().layout == Layout::kChannelsLast ? node
                                                                                     : nullptr;
}

// What `node` does to its channels-last input `x`, if that is affine with constant terms.
std::optional<Affine> AffineOf(const GraphEditor& graph, const Node& node, ValueId x,
                               int64_t channels) {
  if (const auto* norm = node.As<BatchNormalization>()) {
    const bool plain =
        norm->options().layout == Layout::kChannelsLast && norm->options().activation.is_none();
    return plain ? AffineOfBatchNorm(graph, node, channels) : std::nullopt;
  }
  if (IsOp(node, "BatchNormalization")) return std::nullopt;  // In training mode.
  const bool x_first = node.inputs[0] == x;
  const Tensor* term = graph.constant(node.inputs[x_first ? 1 : 0]);
  if (term == nullptr || term->rank() > graph.info(x).rank()) return std::nullopt;
  const bool per_channel =
      term->size() == channels && term->rank() > 0 && term->dim(-1) == channels;
  if ((term->size() != 1 && !per_channel) || (IsOp(node, "Div") && !x_first)) return std::nullopt;
  Affine affine(channels);
  for (int64_t c = 0; c < channels; ++c) {
    const float value = term->data<float>()[per_channel ? c : 0];
    if (IsOp(node, "Mul")) affine.scale[c] = value;
    if (IsOp(node, "Div")) affine.scale[c] = 1 / value;
    if (IsOp(node, "Add")) affine.shift[c] = value;
    if (IsOp(node, "Sub")) affine.shift[c] = x_first ? -value : value;
    if (IsOp(node, "Sub") && !x_first) affine.scale[c] = -1;
  }
  return affine;
}

absl::StatusOr<Tensor> ScaledWeights(const Convolution& conv, const Tensor& weights,
                                     const std::vector<float>& scale) {
  ASSIGN_OR_RETURN(Tensor scaled, Tensor::Allocate(weights.dtype(), weights.shape()));
  const simd::ConvWeights sizes = conv.SizesOf(weights.shape());
  const bool transposed = conv.options().transposed;
  const int64_t length = transposed ? sizes.taps : sizes.inputs * sizes.taps;
  for (int64_t run = 0; run * length < weights.size(); ++run) {
    const int64_t group = run / sizes.outputs / sizes.inputs;
    const float factor = scale[transposed ? group * sizes.outputs + run % sizes.outputs : run];
    const float* from = weights.data<float>() + run * length;
    float* to = scaled.mutable_data<float>() + run * length;
    for (int64_t i = 0; i < length; ++i) to[i] = from[i] * factor;
  }
  return scaled;
}

// `values` * scale, plus the shift if asked for. Absent values are zeros.
ValueId AddScaled(const Tensor* values, const Affine& affine, bool shifted, GraphPatch& patch) {
  std::vector<float> result = shifted ? affine.shift : std::vector<float>(affine.shift.size());
  for (int64_t c = 0; values != nullptr && c < values->size(); ++c) {
    result[c] += static_cast<float>(values->DoubleAt(c)) * affine.scale[c];
  }
  return patch.Constant(Tensor::Vector<float>(result));
}

ValueId FoldIntoConv(const GraphEditor& graph, const Node& root, Node conv, GraphPatch& patch) {
  const Tensor* weights = graph.constant(conv.inputs[kWeights]);
  const Tensor* bias = graph.constant(InputOf(conv, kBias));
  if (weights == nullptr || weights->size() == 0 || InputOf(conv, kResidual) != kNoValue ||
      (bias == nullptr && InputOf(conv, kBias) != kNoValue)) {
    return kNoValue;
  }
  const ValueId x = conv.outputs[0];
  const std::optional<Affine> affine = AffineOf(graph, root, x, graph.info(x).dim(-1));
  if (!affine || !AllFinite(affine->scale)) return kNoValue;
  conv.inputs.resize(kBias + 1);
  conv.inputs[kBias] = AddScaled(bias, *affine, true, patch);
  if (std::ranges::any_of(affine->scale, [](float factor) { return factor != 1; })) {
    conv.inputs[kWeights] =
        patch.Constant(ScaledWeights(*conv.As<Convolution>(), *weights, affine->scale));
    // A scaled weight may overflow where the scaled result would not.
    if (!IsFiniteConstant(graph.info(conv.inputs[kWeights]))) return kNoValue;
  }
  return patch.AddNode(std::move(conv))[0];
}

// Caffe's models scale and shift once more after each batch normalization, and PyTorch's after each
// group normalization.
ValueId FoldIntoNorm(const GraphEditor& graph, const Node& root, Node norm, GraphPatch& patch) {
  const Tensor* scale = graph.constant(norm.inputs[1]);
  const Tensor* shift = graph.constant(norm.inputs[2]);
  const ValueId x = norm.outputs[0];
  if (scale == nullptr || shift == nullptr || !IsKnown(graph.info(x).dim(-1))) return kNoValue;
  const std::optional<Affine> affine = AffineOf(graph, root, x, scale->size());
  if (!affine || !AllFinite(affine->scale)) return kNoValue;
  norm.inputs[1] = AddScaled(scale, *affine, false, patch);
  norm.inputs[2] = AddScaled(shift, *affine, true, patch);
  return patch.AddNode(std::move(norm))[0];
}

Rewrite FoldAffine() {
  return {
      .name = "fold-affine-into-conv",
      .pattern = AnyOf({Op("BatchNormalization"), Op("Mul"), Op("Div"), Op("Add"), Op("Sub")}),
      .replace =
          [](const Match& match, GraphPatch& patch) {
            const GraphEditor& graph = match.graph();
            const Node& root = match.root();
            const bool swapped = !root.As<BatchNormalization>() && graph.constant(root.inputs[0]);
            const ValueId x = root.inputs[swapped ? 1 : 0];
            if (const Node* conv = ChannelsLastProducer<Convolution>(graph, x)) {
              return FoldIntoConv(graph, root, *conv, patch);
            }
            const Node* norm = ChannelsLastProducer<BatchNormalization>(graph, x);
            if (norm == nullptr) norm = FusableProducer(graph, x, IsAnyOf<ChannelsLastGroupNorm>);
            return norm ? FoldIntoNorm(graph, root, *norm, patch) : kNoValue;
          },
  };
}

// The amounts of a Pad that only adds zeros to the spatial axes of a channels-last image, in the
// order of Conv's `pads` attribute.
std::optional<Shape> SpatialZeros(const GraphEditor& graph, const Node& pad) {
  const auto* mode = FindAttribute<std::string>(pad.attributes, "mode");
  const auto* value = FindAttribute<float>(pad.attributes, "value");
  if ((mode && *mode != "constant") || (value && *value != 0) || InputOf(pad, 3) != kNoValue ||
      (InputOf(pad, 2) != kNoValue && graph.Scalar(pad.inputs[2]) != 0.0)) {
    return std::nullopt;
  }
  const Shape all = ListOf(graph, pad, "pads", 1).value_or(Shape());
  const int64_t rank = graph.info(pad.inputs[0]).rank();
  if (rank < 3 || std::ssize(all) != 2 * rank) return std::nullopt;
  Shape spatial;
  for (int64_t i = 0; i < 2 * rank; ++i) {
    const bool is_spatial = i % rank != 0 && i % rank != rank - 1;
    if (all[i] < 0 || all[i] > (is_spatial ? kMaxElements : 0)) return std::nullopt;
    if (is_spatial) spatial.push_back(all[i]);
  }
  return spatial;
}

Rewrite FoldPad() {
  return {
      .name = "fold-pad-into-conv",
      .pattern = Op("Conv", Op("Pad").Shared()),
      .replace =
          [](const Match& match, GraphPatch& patch) {
            Node conv = match.root();
            const Node& pad = *match.graph().Producer(conv.inputs[kImage]);
            const std::optional<Shape> added = SpatialZeros(match.graph(), pad);
            if (!added || !conv.As<Convolution>()) return kNoValue;
            Convolution::Options options = conv.As<Convolution>()->options();
            Window& window = options.window;
            if (options.layout != Layout::kChannelsLast ||
                (window.auto_pad != AutoPad::kNotSet && window.auto_pad != AutoPad::kValid)) {
              return kNoValue;
            }
            // The depthwise kernel skips its padding, but a zero times an infinite weight is NaN.
            if (options.groups > 1 &&
                !IsFiniteConstant(match.graph().info(conv.inputs[kWeights]))) {
              return kNoValue;
            }
            window.auto_pad = AutoPad::kNotSet;
            window.pads.resize(added->size());
            std::ranges::transform(window.pads, *added, window.pads.begin(), std::plus());
            conv.inputs[kImage] = pad.inputs[0];
            conv.op = std::make_shared<Convolution>(std::move(options));
            return patch.AddNode(std::move(conv))[0];
          },
  };
}

}  // namespace

void FuseConvolutions(Graph& graph, const OperatorRegistry& operators) {
  if (std::ranges::none_of(graph.nodes, &Node::As<Convolution>)) return;
  ApplyRewrites(graph, operators,
                {FoldPad(), FoldAffine(), FuseResidual(IsAnyOf<Convolution>),
                 FuseActivation(IsAnyOf<Convolution, BatchNormalization, ChannelsLastGroupNorm>)});
  FusePointwiseConvolutions(graph, operators);
}

}  // namespace onnxd
