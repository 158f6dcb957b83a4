// A classifier reads one token of a transformer's last layer, and a generator only the last.
// Per-token operators then need not be computed for the other tokens.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "engine/ops/elementwise/elementwise.h"
#include "engine/ops/matmul/matmul.h"
#include "engine/ops/normalization/layer_norm.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"
#include "engine/rewrite/rules/passes.h"

namespace onnxd {
namespace {

// The nodes above a Gather whose results are needed only at the index that it selects.
class Region {
 public:
  // `axis` counts from the back, as broadcasting does.
  Region(const GraphEditor& graph, ValueId gathered, int axis) : graph_(graph), axis_(axis) {
    CountRead(gathered);
    for (size_t next = 0; next < nodes_.size() && nodes_.size() < kMaxNodes;) {
      const Node& node = *nodes_[next++];
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (Varies(node, i)) CountRead(node.inputs[i]);
      }
    }
  }

  bool has_matmul() const { return std::ranges::any_of(nodes_, &Node::As<MatMulOperator>); }

  // Adds the nodes again, working on the element `index` of the axis alone. Returns the last.
  ValueId Narrow(int64_t index, GraphPatch& patch) const {
    absl::flat_hash_map<ValueId, ValueId> narrowed;
    ValueId result = kNoValue;
    for (auto original = nodes_.rbegin(); original != nodes_.rend(); ++original) {
      Node node = **original;
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (!Varies(node, i)) continue;
        ValueId& input = node.inputs[i];
        const auto [entry, is_new] = narrowed.try_emplace(input);
        if (is_new) {
          entry->second = patch.AddOnnx("Gather", {input, patch.Ints(Shape{index})},
                                        {{"axis", int64_t{axis_}}});
        }
        input = entry->second;
      }
      result = narrowed[(*original)->outputs[0]] = patch.AddNode(std::move(node))[0];
    }
    return result;
  }

 private:
  // Keeps the pass linear in the graph.
  static constexpr size_t kMaxNodes = 64;

  // Whether the input has the axis, rather than being broadcast along it.
  bool Varies(const Node& node, size_t input) const {
    if (node.As<MatMulOperator>() && input == MatMulOperator::kB) return false;
    const ValueInfo& info = graph_.info(node.inputs[input]);
    return info.rank() >= -axis_ && info.dim(axis_) != 1;
  }

  // A node joins the region once all the readers of its result have joined, so the nodes are in
  // reverse order.
  void CountRead(ValueId value) {
    const Node* node = graph_.Producer(value);
    if (++reads_[value] == graph_.UseCount(value) && node != nullptr && WorksIndexByIndex(*node)) {
      nodes_.push_back(node);
    }
  }

  bool WorksIndexByIndex(const Node& node) const {
    if (node.outputs.size() != 1 || !HasRankedInputs(graph_, node)) return false;
    if (const auto* norm = node.As<LayerNorm>()) {
      const int64_t first = norm->options().axis;
      return axis_ < (first < 0 ? first : first - graph_.info(node.inputs[0]).rank());
    }
    if (const auto* matmul = node.As<MatMulOperator>()) {
      return axis_ < -1 && !matmul->options().transpose_a &&
             graph_.info(node.inputs[0]).rank() > 1 && graph_.info(node.inputs[1]).rank() == 2;
    }
    return node.As<Elementwise>() != nullptr;
  }

  const GraphEditor& graph_;
  int axis_;
  std::vector<const Node*> nodes_;
  absl::flat_hash_map<ValueId, int64_t> reads_;
};

// Only indices 0 and -1 are valid for an operand whose dynamic dimension turns out to be 1.
Rewrite HoistGather() {
  const Capture x("x");
  const Capture index("index");
  return {
      .name = "hoist-gather",
      .pattern = Op("Gather", x, AnyOf({Number(0), Number(-1)}).As(index)),
      .replace =
          [x, index](const Match& match, GraphPatch& patch) {
            const ValueInfo& info = match.info(x);
            const auto* given = FindAttribute<int64_t>(match.root().attributes, "axis");
            const absl::StatusOr<int> axis =
                ResolveAxis(given != nullptr ? *given : 0, info.rank());
            if (!axis.ok() || info.dim(*axis) == 1) return kNoValue;
            const Region region(match.graph(), match[x], *axis - info.rank());
            if (!region.has_matmul()) return kNoValue;
            Node gather = match.root();
            gather.inputs[0] = region.Narrow(match.constant(index)->IntAt(0), patch);
            return patch.AddNode(std::move(gather))[0];
          },
  };
}

}  // namespace

void HoistGathers(Graph& graph, const OperatorRegistry& operators) {
  ApplyRewrites(graph, operators, {HoistGather()});
}

}  // namespace onnxd
