#include "engine/rewrite/rules/pointwise.h"

#include <algorithm>

#include "engine/ops/conv/prologue.h"
#include "engine/ops/conv/separable.h"
#include "engine/ops/elementwise/elementwise.h"
#include "engine/ops/normalization/batch_norm.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"

namespace onnxd {
namespace {

using enum Convolution::Input;

// A channels-last convolution over two axes, with constant weights and bias.
std::optional<SeparableConvolution::Part> PartOf(const GraphEditor& graph, const Node* node) {
  const auto* conv = node != nullptr ? node->As<Convolution>() : nullptr;
  if (conv == nullptr || conv->options().layout != Layout::kChannelsLast) return std::nullopt;
  const Tensor* weights = graph.constant(node->inputs[kWeights]);
  const Tensor* bias = graph.constant(InputOf(*node, kBias));
  if (weights == nullptr || weights->rank() != 4 || weights->size() == 0 ||
      (bias == nullptr && InputOf(*node, kBias) != kNoValue)) {
    return std::nullopt;
  }
  return SeparableConvolution::Part{conv->options(), *weights, bias ? *bias : Tensor()};
}

std::optional<SeparableConvolution::Part> PointwisePartOf(const GraphEditor& graph,
                                                          const Node* node) {
  std::optional<SeparableConvolution::Part> part = PartOf(graph, node);
  const bool pointwise = part && !part->options.transposed && part->options.groups == 1 &&
                         AllAre(Dims(part->weights.shape()).subspan(2), 1) &&
                         AllAre(part->options.window.strides, 1) &&
                         AllAre(part->options.window.pads, 0);
  return pointwise ? part : std::nullopt;
}

Rewrite FuseSeparable() {
  return {
      .name = "fuse-separable-conv",
      .pattern = Op("Conv"),
      .replace =
          [](const Match& match, GraphPatch& patch) {
            const GraphEditor& graph = match.graph();
            const Node& root = match.root();
            const auto depthwise = PartOf(graph, &root);
            if (!depthwise || !root.As<Convolution>()->IsDepthwise(depthwise->weights.shape()))
              return kNoValue;

            const Node* before = graph.Producer(root.inputs[kImage]);
            auto expand = PointwisePartOf(graph, before);
            if (expand && (graph.UseCount(root.inputs[kImage]) != 1 ||
                           InputOf(*before, kResidual) != kNoValue)) {
              expand.reset();
            }
            const Node* after = graph.SoleConsumer(root.outputs[0]);
            auto project = PointwisePartOf(graph, after);
            if (project && after->inputs[kImage] != root.outputs[0]) project.reset();
            if (!expand && !project) return kNoValue;

            const OperatorOr op = SeparableConvolution::Make(expand, *depthwise, project);
            if (!op.ok()) return kNoValue;
            const ValueId fused = patch.Add("SeparableConv", *op,
                                            {(expand ? before : &root)->inputs[kImage],
                                             project ? InputOf(*after, kResidual) : kNoValue});
            if (!project) return fused;
            patch.Replace(after->outputs[0], fused);
            return root.outputs[0];
          },
  };
}

// Collects the nodes that prepare the input of a 1x1 convolution, from the last to the first. Each
// method takes in the producer of `image` if it is of that kind and has no other reader.
struct PrologueFinder {
  const Node* Next() const { return graph.UseCount(image) == 1 ? graph.Producer(image) : nullptr; }

  void TakeActivation() {
    const Node* node = Next();
    const auto activation = node ? ActivationOf(*node, graph.graph()) : std::nullopt;
    if (!activation || !SurelySame(graph.info(node->inputs[0]), graph.info(image))) return;
    prologue.activation = *activation;
    image = node->inputs[0];
  }

  bool TakeBatchNorm() {
    const Node* node = Next();
    const auto* norm = node ? node->As<BatchNormalization>() : nullptr;
    if (norm == nullptr || norm->options().layout != Layout::kChannelsLast ||
        (norm->HasActivation() && !prologue.activation.is_none())) {
      return false;
    }
    std::optional<Affine> affine = AffineOfBatchNorm(graph, *node, channels);
    if (!affine) return false;
    prologue.scale = std::move(affine->scale);
    prologue.shift = std::move(affine->shift);
    if (norm->HasActivation()) prologue.activation = norm->options().activation;
    image = node->inputs[0];
    return true;
  }

  void TakeGate() {
    const Node* node = Next();
    if (node == nullptr || !IsOp(*node, "Mul")) return;
    const Shape gate_shape = {graph.info(image).dim(0), 1, 1, channels};
    for (const int side : {0, 1}) {
      if (SurelySame(graph.info(node->inputs[side]), graph.info(image)) &&
          SurelySame(graph.info(node->inputs[1 - side]).shape, gate_shape)) {
        image = node->inputs[side];
        gate = node->inputs[1 - side];
        return;
      }
    }
  }

  // Returns the images that are joined: only `image`, if no Concat is taken.
  ValueIds TakeParts() {
    const Node* node = Next();
    const bool is_concat = node != nullptr && IsOp(*node, "Concat");
    const auto* axis = is_concat ? FindAttribute<int64_t>(node->attributes, "axis") : nullptr;
    const auto has_channels = [&](ValueId part) {
      return graph.info(part).rank() == 4 && graph.info(part).dim(3) > 0;
    };
    if (axis == nullptr || (*axis != 3 && *axis != -1) ||
        !std::ranges::all_of(node->inputs, has_channels)) {
      prologue.parts = {channels};
      return {image};
    }
    for (const ValueId part : node->inputs) prologue.parts.push_back(graph.info(part).dim(3));
    return node->inputs;
  }

  const GraphEditor& graph;
  ValueId image;
  int64_t channels;
  ValueId gate = kNoValue;
  PrologueConvolution::Prologue prologue = {};
};

Rewrite FusePrologue() {
  return {
      .name = "fuse-conv-prologue",
      .pattern = Op("Conv"),
      .replace =
          [](const Match& match, GraphPatch& patch) {
            const GraphEditor& graph = match.graph();
            const Node& root = match.root();
            const auto conv = PointwisePartOf(graph, &root);
            const ValueId image = root.inputs[kImage];
            if (!conv || graph.info(image).rank() != 4 ||
                graph.info(image).dim(3) != conv->weights.dim(1)) {
              return kNoValue;
            }
            PrologueFinder finder = {graph, image, conv->weights.dim(1)};
            finder.TakeActivation();
            if (!finder.TakeBatchNorm()) finder.TakeGate();
            ValueIds inputs = finder.TakeParts();
            if (inputs[0] == image) return kNoValue;
            inputs.insert(inputs.end(), {InputOf(root, kResidual), finder.gate});
            const OperatorOr op = PrologueConvolution::Make(
                std::move(finder.prologue), conv->options, conv->weights, conv->bias);
            return op.ok() ? patch.Add("PrologueConv", *op, std::move(inputs)) : kNoValue;
          },
  };
}

}  // namespace

void FusePointwiseConvolutions(Graph& graph, const OperatorRegistry& operators) {
  ApplyRewrites(graph, operators, {FuseSeparable()});
  ApplyRewrites(graph, operators, {FusePrologue()});
}

}  // namespace onnxd
