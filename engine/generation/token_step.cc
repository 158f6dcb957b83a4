#include "engine/generation/token_step.h"

#include "engine/generation/graph_tools.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rules/passes.h"

namespace onnxd {
namespace {

using Origin = TokenStep::Origin;

// The tokens of the run that CheckCausal probes.
constexpr int64_t kProbedTokens = 3;

// Whether a tensor of [...,kProbedTokens,keys] has at most `highest` wherever a query meets a later
// token's key.
bool HidesLaterKeys(const Tensor& tensor, int64_t keys, double highest) {
  if (tensor.rank() < 2 || tensor.dim(-1) != keys || tensor.dim(-2) != kProbedTokens) return false;
  for (int64_t row = 0; row < tensor.size() / keys; ++row) {
    for (int64_t key = keys - kProbedTokens + row % kProbedTokens + 1; key < keys; ++key) {
      if (!(tensor.DoubleAt(row * keys + key) <= highest)) return false;
    }
  }
  return true;
}

// Whether a node may combine the activations of the probed tokens. It would compute something
// else if they came one by one. Integers are left out, since models count tokens to get positions.
bool MayMixTokens(const Node& node, const NodeInfo& info) {
  if (!info.has_input(0) || info.constant(0) || !IsFloat(info.input(0).dtype)) return false;
  const Dims shape = info.input(0).shape;
  const auto token_axes = [](Dims sizes) { return std::ranges::count(sizes, kProbedTokens); };
  if (token_axes(shape) == 0) return false;
  const std::string_view type = node.op_type;
  if (type.starts_with("Reduce")) {
    return info.has_output(0) && token_axes(info.output(0).shape) < token_axes(shape);
  }
  if (type.starts_with("Cum")) {
    const Tensor* axis = info.constant(1);
    return axis == nullptr || info.input(0).dim(static_cast<int>(axis->IntAt(0))) == kProbedTokens;
  }
  if (type == "Conv" || type == "ConvTranspose") {
    const Dims weights = info.input(1).shape;
    return weights.size() < 2 || !AllAre(weights.subspan(2), 1);
  }
  return type.ends_with("Pool") || type == "RNN" || type == "GRU" || type == "LSTM";
}

// Probes a few tokens, with zeros for the scores of each self-attention. Its weights then follow
// from its masks, and must leave out the later tokens. No other node may mix the tokens.
absl::Status CheckCausal(const DecoderGraph& decoder, const DecoderGraphs& graphs, int64_t past,
                         const RunControl& control) {
  const Lengths lengths = {past, kProbedTokens, graphs.SampleSourceLength()};
  const int64_t keys = past + lengths.added;
  const auto is_scores = [&](const ValueInfo* info) {
    return info != nullptr && info->is_static() && info->rank() >= 3 && info->dim(-1) == keys &&
           info->dim(-2) == lengths.added;
  };
  const auto visit = [&](const Node& node, const NodeOperands& operands) -> absl::Status {
    const NodeInfo info = operands.info();
    if (MayMixTokens(node, info)) {
      return Unsupported("%s may mix the tokens outside attention", node.place);
    }
    bool is_causal = true;
    if (IsOp(node, "MatMul") && is_scores(operands.outputs[0]) && !info.constant(0) &&
        !info.constant(1)) {
      ASSIGN_OR_RETURN(operands.outputs[0]->constant,
                       Tensor::Zeros(info.output(0).dtype, info.output(0).shape));
    } else if (IsOp(node, "Softmax") && is_scores(operands.outputs[0])) {
      is_causal = HidesLaterKeys(info.output(0).constant, keys, 0);
    } else if (const bool is_onnx = IsOp(node, "Attention");
               is_onnx || IsOp(node, "com.microsoft.MultiHeadAttention")) {
      const auto* flag =
          FindAttribute<int64_t>(node.attributes, is_onnx ? "is_causal" : "unidirectional");
      const Tensor* mask = info.constant(is_onnx ? 3 : 5);
      const bool is_cross =
          info.has_input(1) && info.input(1).rank() >= 3 && info.input(1).dim(-2) == lengths.source;
      is_causal = is_cross || (flag != nullptr && *flag != 0) ||
                  (mask && HidesLaterKeys(*mask, keys, mask->dtype() == DType::kBool ? 0 : -1e4));
    }
    return is_causal ? absl::OkStatus() : Unsupported("%s may attend to later tokens", node.place);
  };
  return ProbeGraph(decoder, graphs.entries, lengths, control, visit).status();
}

bool ReadsOnlyShape(const Node& node) { return IsOp(node, "Shape") || IsOp(node, "Size"); }

absl::Status Analyze(TokenStep& step, const DecoderGraphs& graphs, const RunControl& control) {
  const Graph& graph = step.decoder.graph;
  for (const int i : {0, 1}) {
    ASSIGN_OR_RETURN(step.probes[i],
                     ProbeGraph(step.decoder, graphs.entries, step.lengths[i], control));
  }
  step.origins.assign(graph.values.size(), Origin::kWeights);
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    step.origins[graph.inputs[i]] =
        step.decoder.ports[i].is_positional() ? Origin::kLengths : Origin::kContent;
  }
  for (const Node& node : graph.nodes) {
    // A random number must be drawn anew for each token.
    const bool is_random = node.op->folding() == Folding::kNever && node.subgraphs.empty();
    Origin origin = is_random ? Origin::kContent : Origin::kWeights;
    for (const ValueId id : node.inputs) {
      if (id != kNoValue) origin = std::max(origin, step.origins[id]);
    }
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) step.origins[id] = origin;
    }
  }
  return absl::OkStatus();
}

ValueId AddLengthInput(DecoderGraph& decoder, PortRole role) {
  decoder.ports.push_back({role});
  return decoder.graph.inputs.emplace_back(
      decoder.graph.AddValue(ValueInfo::Of(DType::kInt64, Shape{1})));
}

// Computes the shapes of the pasts and of the activations from two new inputs, the position and the
// encoder's length. The probes tell which of them each size follows.
class ShapeCutter {
 public:
  explicit ShapeCutter(TokenStep& step)
      : step_(step),
        graph_(step.decoder.graph),
        source_length_(AddLengthInput(step.decoder, PortRole::kSourceLength)) {
    step.position = AddLengthInput(step.decoder, PortRole::kPastLength);
  }

  absl::Status Cut() {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      if (!ReadsOnlyShape(node) || step_.origins[node.inputs[0]] != Origin::kContent) {
        Keep(std::move(node));
        continue;
      }
      const ValueId output = node.outputs[0];
      const Tensor& first = step_.probes[0][output].constant;
      const Tensor& second = step_.probes[1][output].constant;
      if (first && Identical(first, second)) {
        graph_.values[output] = ValueInfo::Holding(first);
        step_.origins[output] = Origin::kWeights;
        continue;
      }
      if (first.rank() != 1 || first.shape() != second.shape()) return Unexplained(node);
      Node concat = {
          .op_type = "Concat", .place = node.place, .attributes = {{"axis", int64_t{0}}}};
      for (int64_t i = 0; i < first.size(); ++i) {
        ASSIGN_OR_RETURN(concat.inputs.emplace_back(), Size(node, first.IntAt(i), second.IntAt(i)));
      }
      RETURN_IF_ERROR(AppendNode(graph_, std::move(concat), output).status());
      step_.origins[output] = Origin::kLengths;
    }
    return absl::OkStatus();
  }

 private:
  static absl::Status Unexplained(const Node& node) {
    return Unsupported("%s reads a size that does not follow the length", node.place);
  }

  // What was computed from a shape that has been cut no longer depends on the content.
  void Keep(Node node) {
    const auto is_content = [&](ValueId id) {
      return id != kNoValue && step_.origins[id] == Origin::kContent;
    };
    for (const ValueId id : node.outputs) {
      if (is_content(id) && std::ranges::none_of(node.inputs, is_content)) {
        step_.origins[id] = Origin::kLengths;
      }
    }
    graph_.nodes.push_back(std::move(node));
  }

  absl::StatusOr<ValueId> Size(const Node& node, int64_t first, int64_t second) {
    if (first == second) return AddInts(graph_, Shape{first});
    const auto& [early, late] = step_.lengths;
    const bool follows_past = second - first == late.past - early.past;
    if (!follows_past && second - first != late.source - early.source) return Unexplained(node);
    ASSIGN_OR_RETURN(const ValueId offset,
                     AddInts(graph_, Shape{first - (follows_past ? early.past : early.source)}));
    return AppendNode(graph_, {.op_type = "Add",
                               .place = node.place,
                               .inputs = {follows_past ? step_.position : source_length_, offset}});
  }

  TokenStep& step_;
  Graph& graph_;
  ValueId source_length_;
};

}  // namespace

absl::Status SpecializeForOneToken(DecoderGraph& decoder, std::span<const CacheEntry> entries,
                                   const RunControl& control) {
  Graph& graph = decoder.graph;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    ValueInfo& info = graph.values[graph.inputs[i]];
    info = ValueInfo::Of(info.dtype, decoder.InputShape(i, entries, {kUnknown, 1, kUnknown}));
    NameUnknownSizes(info, graph.next_symbol);
  }
  return Specialize(graph, control);
}

absl::StatusOr<TokenStep> MakeTokenStep(const DecoderGraphs& graphs, const RunControl& control) {
  // A prefix language model is causal only after its first run.
  if (graphs.first || graphs.next_takes_chunks) {
    RETURN_IF_ERROR(CheckCausal(graphs.first ? *graphs.first : graphs.next, graphs, 0, control));
  }
  if (graphs.next_takes_chunks) RETURN_IF_ERROR(CheckCausal(graphs.next, graphs, 2, control));

  // The position and the encoder's length differ by different amounts.
  const int64_t source = graphs.SampleSourceLength();
  TokenStep step = {
      .decoder = graphs.next,
      .lengths = {{{2, 1, source}, {4, 1, source + (graphs.fixed_source_length > 0 ? 0 : 5)}}}};
  RETURN_IF_ERROR(SpecializeForOneToken(step.decoder, graphs.entries, control));
  RETURN_IF_ERROR(Analyze(step, graphs, control));
  RETURN_IF_ERROR(ShapeCutter(step).Cut());
  RETURN_IF_ERROR(Specialize(step.decoder.graph, control));
  // Each layer slices the mask to its own keys, and those slices are now the same node.
  MergeCommonValues(step.decoder.graph);
  RETURN_IF_ERROR(Analyze(step, graphs, control));
  return step;
}

}  // namespace onnxd
