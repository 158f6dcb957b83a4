#include "engine/generation/token_graph.h"

#include <map>

#include "engine/generation/graph_tools.h"
#include "engine/ops/elementwise/elementwise.h"
#include "engine/rewrite/queries.h"
#include "engine/runtime/batch_proof.h"
#include "engine/runtime/compile.h"

namespace onnxd {
namespace {

using Origin = TokenStep::Origin;

// Builds the token graph and the position graph. Both start with the step's table of values, so a
// value has the same id in all three.
class Splitter {
 public:
  Splitter(TokenStep& step, std::span<const CacheEntry> entries)
      : step_(step),
        original_(step.decoder.graph),
        sites_(FindAttention(step, entries)),
        tokens_(result_.tokens.graph),
        is_computed_(original_.values.size()) {
    tokens_.values = original_.values;
    tokens_.next_symbol = original_.next_symbol;
    count_ = tokens_.next_symbol--;
    positions_.decoder = step.decoder;
    positions_.decoder.graph.outputs.clear();
  }

  absl::StatusOr<ResidentGraphs> Split() {
    RETURN_IF_ERROR(AddInputs());
    const std::vector<bool> needed = NeededValues();
    for (const Node& node : original_.nodes) {
      const auto output = std::ranges::find_if(
          node.outputs, [&](ValueId id) { return id != kNoValue && needed[id]; });
      if (output == node.outputs.end() || step_.origins[*output] == Origin::kLengths) continue;
      const auto site = sites_.find(*output);
      RETURN_IF_ERROR(site != sites_.end() ? AddAttention(node, site->second) : AddNode(node));
    }
    if (result_.page_floats == 0) return Unsupported("no attention reads the past");
    const ValueId logits = original_.outputs[0];
    if (!is_computed_[logits]) return Unsupported("the logits do not depend on the tokens");
    ASSIGN_OR_RETURN(tokens_.outputs.emplace_back(), AsFloat(logits, "the logits"));
    tokens_.RemoveUnused();
    FinishPositions();
    return std::move(result_);
  }

 private:
  absl::Status AddInputs() {
    const std::vector<Port>& ports = step_.decoder.ports;
    const auto port = std::ranges::find(ports, PortRole::kTokens, &Port::role);
    if (port == ports.end()) return Unsupported("the graph does not read its tokens");
    const ValueId ids = original_.inputs[port - ports.begin()];
    tokens_.values[ids].shape = {count_, 1};
    is_computed_[ids] = true;
    const Shape places = {count_, sizeof(TokenPlace)};
    tokens_.inputs = {ids, tokens_.AddValue(ValueInfo::Of(DType::kUint8, places))};
    return absl::OkStatus();
  }

  // What the logits depend on, once the sites have been replaced.
  std::vector<bool> NeededValues() const {
    std::vector<bool> needed(original_.values.size());
    const auto need = [&](ValueId id) {
      if (id != kNoValue) needed[id] = true;
    };
    need(original_.outputs[0]);
    for (auto node = original_.nodes.rbegin(); node != original_.nodes.rend(); ++node) {
      for (const ValueId output : node->outputs) {
        if (output == kNoValue || !needed[output]) continue;
        if (const auto found = sites_.find(output); found != sites_.end()) {
          const AttentionSite& site = found->second;
          std::ranges::for_each(std::array{site.query, site.key, site.value, site.sinks,
                                           site.query_norm, site.key_norm},
                                need);
        } else {
          std::ranges::for_each(node->inputs, need);
        }
      }
    }
    return needed;
  }

  // The input of the token graph that has a value of the position graph for each token.
  ValueId Feature(ValueId id, DType dtype, Shape shape) {
    const auto [entry, is_new] = features_.try_emplace({id, shape.size()});
    if (!is_new) return entry->second;
    positions_.decoder.graph.outputs.push_back(id);
    positions_.features.push_back(ValueInfo::Of(dtype, shape));
    shape[0] = count_;
    return entry->second =
               tokens_.inputs.emplace_back(tokens_.AddValue(ValueInfo::Of(dtype, shape)));
  }

  // The token graph's value for an input of `reader`, which broadcasts it to `rank` axes.
  absl::StatusOr<ValueId> Operand(ValueId id, const Node& reader, size_t rank = 0) {
    if (id == kNoValue || step_.origins[id] == Origin::kWeights || is_computed_[id]) return id;
    if (step_.origins[id] == Origin::kContent) {
      return Unsupported("%s reads a past or the encoder's output, but not as attention does",
                         reader.place);
    }
    Shape shape = step_.shape(id);
    if (shape.size() < rank) shape.insert(shape.begin(), rank - shape.size(), 1);
    const DType dtype = original_.values[id].dtype;
    if (!step_.HasFixedShape(id) || shape.empty() || shape[0] != 1 || dtype == DType::kString) {
      return Unsupported("%s reads a value that has no row of one size for each position",
                         reader.place);
    }
    return Feature(id, dtype, std::move(shape));
  }

  // Whether, for one token, the node gives the elements of its input 0 in their order.
  bool IsView(const Node& node) const {
    constexpr std::array kTypes = {"Reshape", "Flatten",  "Squeeze",  "Unsqueeze",
                                   "Expand",  "Identity", "Transpose"};
    const auto is_constant = [&](ValueId id) {
      return id == kNoValue || original_.values[id].constant;
    };
    if (std::ranges::none_of(kTypes, [&](const char* type) { return IsOp(node, type); }) ||
        !std::ranges::all_of(std::span(node.inputs).subspan(1), is_constant) ||
        !step_.HasFixedShape(node.inputs[0]) || !step_.HasFixedShape(node.outputs[0]) ||
        step_.size(node.inputs[0]) != step_.size(node.outputs[0])) {
      return false;
    }
    if (!IsOp(node, "Transpose")) return true;
    const auto* order = FindAttribute<std::vector<int64_t>>(node.attributes, "perm");
    const Shape& shape = step_.shape(node.inputs[0]);
    if (order == nullptr) return false;
    std::vector<int64_t> moved = *order;
    std::erase_if(moved, [&](int64_t axis) { return axis >= 0 && shape[axis] == 1; });
    return std::ranges::is_sorted(moved) && (moved.empty() || moved.front() >= 0);
  }

  // The value that `id` is a view of.
  ValueId Root(ValueId id) const {
    const auto found = roots_.find(id);
    return found != roots_.end() ? found->second : id;
  }

  // Computes `output` as a Reshape that keeps the tokens on the first axis.
  absl::Status AddView(ValueId from, ValueId output, const Node& node) {
    from = roots_[output] = Root(from);
    Shape target = step_.shape(output);
    if (target.empty() || step_.size(output) == 0) {
      return Unsupported("%s has no axis for the tokens", node.place);
    }
    const Shape& shape = tokens_.values[from].shape;
    target[0] = target[0] == 1 && !shape.empty() && shape[0] == count_ ? 0 : -1;
    ASSIGN_OR_RETURN(const ValueId sizes, AddInts(tokens_, target));
    RETURN_IF_ERROR(AppendNode(tokens_,
                               {.op_type = "Reshape", .place = node.place, .inputs = {from, sizes}},
                               output)
                        .status());
    is_computed_[output] = true;
    return absl::OkStatus();
  }

  absl::Status AddNode(const Node& original) {
    Node node = original;
    const ValueId output = node.outputs[0];
    const size_t rank = node.As<Elementwise>() != nullptr ? step_.shape(output).size() : 0;
    for (ValueId& input : node.inputs) {
      ASSIGN_OR_RETURN(input, Operand(input, original, rank));
    }
    if (output != kNoValue && step_.origins[output] == Origin::kContent && IsView(original)) {
      return AddView(node.inputs[0], output, node);
    }
    RETURN_IF_ERROR(At(node.place, tokens_.Infer(node)));
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) is_computed_[id] = true;
    }
    if (!NodeOperands(node, tokens_.values).outputs_are_constant()) {
      tokens_.nodes.push_back(std::move(node));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ValueId> AsFloat(ValueId id, const std::string& place) {
    return id == kNoValue ? id : AppendCast(tokens_, id, DType::kFloat32, place);
  }

  // A token's row of a rotary table.
  absl::StatusOr<ValueId> Angles(ValueId table, const AttentionSite& site, const Node& node) {
    if (table == kNoValue) return kNoValue;
    const ValueId index = site.rotary_position != kNoValue ? site.rotary_position : step_.position;
    const auto [entry, is_new] = angles_.try_emplace({table, index});
    if (is_new) {
      ASSIGN_OR_RETURN(entry->second, AppendNode(positions_.decoder.graph,
                                                 {.op_type = "Gather",
                                                  .place = node.place,
                                                  .inputs = {table, index},
                                                  .attributes = {{"axis", int64_t{0}}}}));
    }
    return Feature(entry->second, DType::kFloat32, {1, 1, site.options.args.pairs});
  }

  int MaskOf(const AttentionSite& site) {
    if (site.masks.empty()) return -1;
    const MaskRecipe recipe = {site.masks, site.options.args.query_heads, site.is_cross()};
    std::vector<MaskRecipe>& masks = positions_.masks;
    const auto index = std::ranges::find(masks, recipe) - masks.begin();
    if (index == std::ssize(masks)) masks.push_back(recipe);
    return static_cast<int>(index);
  }

  absl::Status AddAttention(const Node& node, const AttentionSite& site) {
    using enum CachedAttention::Input;
    CachedAttention::Options options = site.options;
    options.mask = MaskOf(site);
    int64_t& floats = site.is_cross() ? result_.source_page_floats : result_.page_floats;
    options.args.cache.offset = std::exchange(floats, floats + options.args.cache.Floats());
    if (floats > kMaxElements) return Unsupported("a page of the cache would be too large");
    if (site.is_cross()) {
      result_.source_heads.push_back({options.args.cache, site.key_entry, site.value_entry});
    }

    ValueIds inputs = {kNoValue, site.query, site.key,        site.value,   kNoValue,
                       kNoValue, site.sinks, site.query_norm, site.key_norm};
    for (ValueId& input : inputs) {
      ASSIGN_OR_RETURN(input, Operand(input, node));
      ASSIGN_OR_RETURN(input, AsFloat(Root(input), node.place));
    }
    inputs[kPlaces] = tokens_.inputs[ResidentGraphs::kPlaces];
    ASSIGN_OR_RETURN(inputs[kCosines], Angles(site.cosines, site, node));
    ASSIGN_OR_RETURN(inputs[kSines], Angles(site.sines, site, node));
    if (site.smooth_softmax && site.sinks == kNoValue) {
      ASSIGN_OR_RETURN(const Tensor zeros,
                       Tensor::Zeros(DType::kFloat32, Shape{options.args.query_heads}));
      inputs[kSinks] = tokens_.AddConstant(zeros);
    }
    // A domain of its own keeps the rewrites from merging two layers that have the same inputs.
    ASSIGN_OR_RETURN(ValueId result,
                     AppendNode(tokens_, {.op_type = "CachedAttention",
                                          .domain = "onnxd",
                                          .place = node.place,
                                          .inputs = std::move(inputs),
                                          .op = std::make_shared<CachedAttention>(options)}));
    const ValueId output = node.outputs[0];
    ASSIGN_OR_RETURN(result,
                     AppendCast(tokens_, result, original_.values[output].dtype, node.place));
    return AddView(result, output, node);
  }

  void FinishPositions() {
    Graph& graph = positions_.decoder.graph;
    for (MaskRecipe& recipe : positions_.masks) {
      for (MaskTerm& term : recipe.terms) {
        graph.outputs.push_back(term.value);
        term.value = static_cast<ValueId>(graph.outputs.size() - 1);
      }
    }
    graph.RemoveUnused();
    positions_.decoder.RemoveUnusedInputs();
    CompactValues(graph);
    result_.positions = std::make_unique<PositionTable>(std::move(positions_));
  }

  const TokenStep& step_;
  const Graph& original_;
  const absl::flat_hash_map<ValueId, AttentionSite> sites_;
  ResidentGraphs result_;
  Graph& tokens_;
  PositionGraph positions_;
  // The symbol for the number of tokens.
  int64_t count_;
  // Indexed by the step's ValueIds: whether the token graph has the value.
  std::vector<bool> is_computed_;
  absl::flat_hash_map<ValueId, ValueId> roots_;
  // By the position graph's value and the rank.
  std::map<std::pair<ValueId, size_t>, ValueId> features_;
  // By the table and the index.
  std::map<std::pair<ValueId, ValueId>, ValueId> angles_;
};

// The tokens of a run are the samples of a batch, so they must be proved independent in that way.
absl::Status ProveTokensIndependent(const Graph& graph) {
  const std::vector<ValueSpec> inputs(graph.inputs.size());
  const ValueSpec logits = {.name = "logits"};
  const Batching proof = ProveSamplesIndependent(graph, inputs, {&logits, 1});
  if (!proof.rows_independent) return Unsupported("with tokens for rows, %s", proof.obstacle);
  return absl::OkStatus();
}

// Makes the nodes that no attention depends on, such as the head and the last feed-forward block,
// work on the wanted tokens alone.
absl::Status SelectWantedTokens(Graph& graph, const RunControl& control) {
  const int64_t count = graph.values[graph.inputs[0]].dim(0);
  const ValueId wanted = graph.AddValue(ValueInfo::Of(DType::kInt64, Shape{graph.next_symbol--}));
  const ValueId logits = std::exchange(graph.outputs, {}).front();
  for (const Node& node : graph.nodes) {
    if (node.As<CachedAttention>() != nullptr) graph.outputs.push_back(node.outputs[0]);
  }
  std::vector<bool> has_all = graph.NeededValues();
  std::vector<bool> varies(graph.values.size());
  for (const ValueId id : graph.inputs) has_all[id] = varies[id] = true;
  graph.inputs.insert(graph.inputs.begin() + ResidentGraphs::kWanted, wanted);

  absl::flat_hash_map<ValueId, ValueId> selected;
  const auto select = [&](ValueId& id, const std::string& place) -> absl::Status {
    if (id == kNoValue || !has_all[id] || !varies[id]) return absl::OkStatus();
    if (graph.values[id].rank() == 0 || graph.values[id].dim(0) != count) {
      return Unsupported("%s has an input without the tokens on its first axis", place);
    }
    const auto [entry, is_new] = selected.try_emplace(id);
    if (is_new) {
      ASSIGN_OR_RETURN(entry->second, AppendNode(graph, {.op_type = "Gather",
                                                         .place = place,
                                                         .inputs = {id, wanted},
                                                         .attributes = {{"axis", int64_t{0}}}}));
    }
    id = entry->second;
    return absl::OkStatus();
  };
  for (Node& node : std::exchange(graph.nodes, {})) {
    const auto any = [](const ValueIds& ids, const std::vector<bool>& flags) {
      return std::ranges::any_of(ids, [&](ValueId id) { return id != kNoValue && flags[id]; });
    };
    const bool runs_on_all = any(node.outputs, has_all);
    for (const ValueId id : node.outputs) {
      if (id == kNoValue) continue;
      has_all[id] = runs_on_all;
      varies[id] = any(node.inputs, varies);
    }
    for (ValueId& input : node.inputs) {
      if (!runs_on_all) RETURN_IF_ERROR(select(input, node.place));
    }
    graph.nodes.push_back(std::move(node));
  }
  graph.outputs = {logits};
  RETURN_IF_ERROR(select(graph.outputs[0], "the logits"));
  return Specialize(graph, control);
}

// Cuts the first step's graph down to the keys and values of the encoder's output.
absl::Status AddSourceGraph(const DecoderGraphs& graphs, const RunControl& control,
                            ResidentGraphs& resident) {
  DecoderGraph source = *graphs.first;
  const std::vector<ValueId> all = std::exchange(source.graph.outputs, {});
  for (SourceHeads& heads : resident.source_heads) {
    // Until now, they were the numbers of the cache's entries.
    for (int* output : {&heads.key_output, &heads.value_output}) {
      const auto index = std::ranges::find(source.presents, *output) - source.presents.begin();
      *output = static_cast<int>(source.graph.outputs.size());
      ASSIGN_OR_RETURN(source.graph.outputs.emplace_back(),
                       AppendCast(source.graph, all[1 + index], DType::kFloat32, "a present"));
    }
  }
  RETURN_IF_ERROR(SpecializeForOneToken(source, graphs.entries, control));
  source.RemoveUnusedInputs();
  for (const Port& port : source.ports) {
    if (port.role == PortRole::kSource || port.role == PortRole::kSourceMask) continue;
    return Unsupported("the keys or values of the encoder's output depend on the tokens");
  }
  resident.source = std::move(source);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ResidentGraphs> MakeResidentGraphs(const DecoderGraphs& graphs,
                                                  const RunControl& control) {
  ASSIGN_OR_RETURN(TokenStep step, MakeTokenStep(graphs, control));
  ASSIGN_OR_RETURN(ResidentGraphs resident, Splitter(step, graphs.entries).Split());
  RETURN_IF_ERROR(ProveTokensIndependent(resident.tokens.graph));
  RETURN_IF_ERROR(SelectWantedTokens(resident.tokens.graph, control));
  if (!resident.source_heads.empty()) RETURN_IF_ERROR(AddSourceGraph(graphs, control, resident));

  // The second graph of a pair was never meant for the first position.
  std::array<TokenPlace, 3> tokens = {};
  for (int i = 0; i < std::ssize(tokens); ++i) {
    tokens[i].position = i;
    tokens[i].source_length = graphs.SampleSourceLength();
  }
  Serial serial;
  RETURN_IF_ERROR(resident.positions->Find(tokens, {serial, control}).status());
  return resident;
}

}  // namespace onnxd
