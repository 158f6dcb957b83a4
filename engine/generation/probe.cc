#include "engine/generation/probe.h"

#include "engine/base/text.h"
#include "engine/generation/graph_tools.h"
#include "engine/graph/evaluate.h"
#include "engine/graph/folding.h"
#include "engine/rewrite/queries.h"

namespace onnxd {
namespace {

// Larger results of constants are weights, which a probe has no use for.
constexpr int64_t kMaxProbedBytes = 1 << 20;

bool IsWorthComputing(const Node& node, const NodeOperands& operands) {
  return (node.op->folding() != Folding::kNever || IsOp(node, "If")) &&
         operands.inputs_are_constant() && !operands.outputs_are_constant() &&
         (StaticBytes(operands.outputs) <= kMaxProbedBytes || IsOp(node, "If"));
}

// The number of positions that a node's table has, or at most 0 if it reads none. `early` is for
// one token at `position`, and `late` for the next one.
int64_t PositionsInTable(const Graph& graph, const Node& node, const Probe& early,
                         const Probe& late, int64_t position) {
  const auto table_rows = [&](size_t input, int64_t axis) -> int64_t {
    const ValueId id = InputOf(node, input);
    if (id == kNoValue || !graph.values[id].constant) return 0;
    const absl::StatusOr<int> resolved = ResolveAxis(axis, graph.values[id].rank());
    return resolved.ok() ? graph.values[id].dim(*resolved) : 0;
  };
  // What an index adds to the position, if it moves with it.
  const auto offset = [&](size_t input) -> std::optional<int64_t> {
    const Tensor& before = early[node.inputs[input]].constant;
    const Tensor& after = late[node.inputs[input]].constant;
    if (before.size() != 1 || after.size() != 1 || before.IntAt(0) < position ||
        before.IntAt(0) > kMaxElements || after.IntAt(0) != before.IntAt(0) + 1) {
      return std::nullopt;
    }
    return before.IntAt(0) - position;
  };
  if (IsOp(node, "com.microsoft.GroupQueryAttention")) {
    const auto* rotates = FindAttribute<int64_t>(node.attributes, "do_rotary");
    return rotates != nullptr && *rotates != 0 ? table_rows(7, 0) : 0;
  }
  if (IsOp(node, "com.microsoft.RotaryEmbedding")) return table_rows(2, 0);
  if (IsOp(node, "RotaryEmbedding")) return InputOf(node, 3) != kNoValue ? table_rows(1, 0) : 0;
  if (IsOp(node, "Gather") && offset(1)) {
    const auto* axis = FindAttribute<int64_t>(node.attributes, "axis");
    return table_rows(0, axis != nullptr ? *axis : 0) - *offset(1);
  }
  if (IsOp(node, "Slice") && node.inputs.size() > 2 && offset(2)) {
    const ValueId axes = InputOf(node, 3);
    if (axes != kNoValue && early[axes].constant.size() != 1) return 0;
    const int64_t rows = table_rows(0, axes != kNoValue ? early[axes].constant.IntAt(0) : 0);
    return rows == 0 ? 0 : rows - *offset(2) + 1;
  }
  return 0;
}

// Whether a Gather's index is still inside its table after `positions` tokens, because the graph
// clamps it or wraps it around. `early` is for one token at `position`.
bool StaysInTable(const DecoderGraphs& graphs, const Node& gather, const Probe& early,
                  int64_t position, int64_t positions, const RunControl& control) {
  const Lengths lengths = {.past = positions, .source = graphs.SampleSourceLength()};
  const absl::StatusOr<Probe> far = ProbeGraph(graphs.next, graphs.entries, lengths, control);
  if (!far.ok()) return false;
  const Tensor& index = (*far)[gather.inputs[1]].constant;
  const int64_t offset = early[gather.inputs[1]].constant.IntAt(0) - position;
  return index.size() == 1 && index.IntAt(0) < positions + offset;
}

absl::Status CheckPresents(const DecoderGraphs& graphs, const Probe& probe, int64_t length) {
  const DecoderGraph& next = graphs.next;
  for (size_t i = 0; i < next.presents.size(); ++i) {
    const CacheEntry& entry = graphs.entries[next.presents[i]];
    const ValueInfo& present = probe[next.graph.outputs[1 + i]];
    const ValueInfo expected = ValueInfo::Of(entry.dtype, entry.ShapeFor(length));
    if (!ShapesContradict(present, expected)) continue;
    return Invalid("the present of %s must be %s, but is %s", Quoted(entry.name),
                   expected.ToString(), present.ToString());
  }
  return absl::OkStatus();
}

// The arithmetic that the cache depends on. Only a prompt's last token needs the rest.
double FlopsPerToken(const Graph& graph, Probe& probe) {
  std::vector<bool> needed(probe.size());
  for (const ValueId id : std::span(graph.outputs).subspan(1)) needed[id] = true;
  double flops = 0;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_needed = [&](ValueId id) { return id != kNoValue && needed[id]; };
    if (std::ranges::none_of(node->outputs, is_needed)) continue;
    for (const ValueId id : node->inputs) {
      if (id != kNoValue) needed[id] = true;
    }
    const NodeOperands operands(*node, probe);
    if (operands.all_are_static()) flops += node->op->Flops(operands.info());
  }
  return flops;
}

}  // namespace

absl::StatusOr<Probe> ProbeGraph(
    const DecoderGraph& decoder, std::span<const CacheEntry> entries, const Lengths& lengths,
    const RunControl& control,
    const std::function<absl::Status(const Node&, const NodeOperands&)>& visit) {
  const Graph& graph = decoder.graph;
  Probe probe(graph.values.begin(), graph.values.end());
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    ValueInfo& info = probe[graph.inputs[i]];
    info = ValueInfo::Of(info.dtype, decoder.InputShape(i, entries, lengths));
    if (!decoder.ports[i].is_positional()) continue;
    ASSIGN_OR_RETURN(info.constant, decoder.PositionalInput(i, lengths));
  }
  std::vector<Value> values(probe.size());
  Serial serial;
  for (const Node& node : graph.nodes) {
    RETURN_IF_ERROR(control.Check());
    const NodeOperands operands(node, probe);
    RETURN_IF_ERROR(
        AtNode(node, operands.info(), InferOutputs(*node.op, operands.inputs, operands.outputs)));
    if (IsWorthComputing(node, operands)) {
      for (const ValueId id : node.inputs) {
        if (id != kNoValue) values[id] = probe[id].constant;
      }
      const absl::Status status = EvaluateNode(node, values, {serial, control});
      if (!absl::IsUnimplemented(status)) RETURN_IF_ERROR(status);
      for (const ValueId id : node.outputs) {
        if (id != kNoValue && values[id].is_tensor()) probe[id] = ValueInfo::Holding(values[id]);
      }
    }
    if (visit) RETURN_IF_ERROR(visit(node, operands));
  }
  return probe;
}

absl::StatusOr<DecoderInfo> MeasureDecoder(const DecoderGraphs& graphs, const RunControl& control) {
  const Graph& graph = graphs.next.graph;
  // The second graph of a pair need not take an empty past.
  constexpr int64_t kPast = 1;
  std::array<Probe, 2> probes;
  for (const int i : {0, 1}) {
    const Lengths lengths = {.past = kPast + i, .source = graphs.SampleSourceLength()};
    absl::StatusOr<Probe> probe = ProbeGraph(graphs.next, graphs.entries, lengths, control);
    absl::Status status = probe.status();
    if (status.ok()) status = CheckPresents(graphs, *probe, lengths.past + 1);
    RETURN_IF_ERROR(At(absl::StrFormat("for one token after %d", lengths.past), status));
    probes[i] = *std::move(probe);
  }

  DecoderInfo info;
  const ValueInfo& logits = probes[0][graph.outputs[0]];
  if (logits.rank() >= 2 && logits.rank() <= 3) info.vocabulary_size = logits.dim(-1);
  if (info.vocabulary_size <= 0) {
    return Invalid(
        "the logits must be [batch,tokens,vocabulary] with a known vocabulary, but are %s",
        logits.ToString());
  }
  for (const Node& node : graph.nodes) {
    const int64_t positions = PositionsInTable(graph, node, probes[0], probes[1], kPast);
    if (positions <= 0 || (info.max_length > 0 && positions >= info.max_length)) continue;
    if (IsOp(node, "Gather") && StaysInTable(graphs, node, probes[0], kPast, positions, control)) {
      continue;
    }
    info.max_length = positions;
  }
  if (graphs.encoder) {
    const bool takes_ids =
        std::ranges::count(graphs.encoder->ports, PortRole::kTokens, &Port::role) > 0;
    info.source = takes_ids ? DecoderInfo::Source::kTokens : DecoderInfo::Source::kAudioFeatures;
  }
  for (const CacheEntry& entry : graphs.entries) {
    if (!entry.grows) continue;
    info.cache_bytes_per_token = AddSizes(info.cache_bytes_per_token, entry.BytesPerToken());
  }
  info.flops_per_token = FlopsPerToken(graph, probes[0]);
  return info;
}

}  // namespace onnxd
