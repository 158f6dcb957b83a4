#include "engine/runtime/compile.h"

#include "absl/container/flat_hash_set.h"
#include "engine/graph/folding.h"
#include "engine/graph/subgraph.h"
#include "engine/ops/common/builtin_operators.h"
#include "engine/rewrite/half_precision.h"
#include "engine/rewrite/optimize.h"
#include "engine/runtime/executor.h"
#include "engine/weights/packing_scope.h"
#include "engine/weights/shared_weights.h"

namespace onnxd {
namespace {

// Counts the readers of each value, so that a constant is freed as soon as its last reader has
// folded or packed it, and a load never holds two whole copies of the weights.
class Readers {
 public:
  explicit Readers(Graph& graph) : graph_(graph), counts_(graph.CountReaders()) {}

  void Leave(ValueId id) {
    if (id != kNoValue && --counts_[id] == 0) graph_.values[id].constant = Tensor();
  }

 private:
  Graph& graph_;
  std::vector<int32_t> counts_;
};

class Compiler {
 public:
  Compiler(bool rewrites, const ModelLimits& limits, const RunEnvironment& load,
           Precision precision)
      : rewrites_(rewrites),
        load_(load.control),
        folding_(limits, load.control),
        environment_{serial_, folding_.control()},
        packing_(load.parallel, precision) {}

  // Call this first. Subgraphs, and nodes that were folded alike, hold the same constant under
  // several ValueIds.
  void TrackConstants(Graph& graph) {
    for (ValueInfo& info : graph.values) {
      if (packing_.Track(info.constant)) aliased_.insert(info.constant.data());
    }
    for (const Node& node : graph.nodes) {
      for (const auto& subgraph : node.subgraphs) TrackConstants(subgraph->graph);
    }
  }

  absl::Status Compile(Graph& graph) {
    RETURN_IF_ERROR(KeepHalvesInFloat32(graph, BuiltinOperators()));
    if (rewrites_) Rewrite(graph);
    Readers readers(graph);
    for (Node& node : graph.nodes) {
      RETURN_IF_ERROR(load_.Check());
      node.attributes = {};
      for (const std::shared_ptr<Subgraph>& subgraph : node.subgraphs) {
        RETURN_IF_ERROR(Compile(subgraph->graph));
        subgraph->runner = std::make_unique<Program>(subgraph->graph);
      }
      if (Folds(graph, node)) {
        for (const ValueId id : node.inputs) readers.Leave(id);
        node.op = nullptr;
      } else {
        RETURN_IF_ERROR(At(node.place, Bind(graph, node, readers)));
      }
    }
    std::erase_if(graph.nodes, [](const Node& node) { return node.op == nullptr; });
    CompactValues(graph);
    for (ValueInfo& info : graph.values) info.constant = ShareWeights(info.constant);
    return absl::OkStatus();
  }

 private:
  // Rules do not fold a scale into weights that others read too, since that would copy them. They
  // see only one ValueId's readers, so aliased constants are marked as graph outputs while they
  // run.
  void Rewrite(Graph& graph) {
    const size_t outputs = graph.outputs.size();
    for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
      const Tensor& constant = graph.values[id].constant;
      if (constant && aliased_.contains(constant.data())) graph.outputs.push_back(id);
    }
    Optimize(graph, BuiltinOperators(), winograd_budget_);
    if (graph.outputs.size() == outputs) return;
    graph.outputs.resize(outputs);
    graph.RemoveUnused();
  }

  // A node that fails to fold stays, and fails again if a run ever reaches it.
  bool Folds(Graph& graph, const Node& node) {
    const NodeOperands operands(node, graph.values);
    return node.op->folding() != Folding::kNever && operands.inputs_are_constant() &&
           (IsUpcast(graph, node) || folding_.Grant(operands)) &&
           FoldOperands(*node.op, operands, environment_).value_or(false);
  }

  absl::Status Bind(Graph& graph, Node& node, Readers& readers) {
    const NodeOperands operands(node, graph.values);
    const auto is_constant = [](const ValueInfo* info) { return info && info->constant; };
    if (std::ranges::none_of(operands.inputs, is_constant)) return absl::OkStatus();
    // Rewrites and folding have made new constants since TrackConstants.
    for (const ValueId id : node.inputs) {
      if (id != kNoValue) packing_.Track(graph.values[id].constant);
    }
    ASSIGN_OR_RETURN(Binding binding, node.op->BindConstants(operands.info()));
    if (binding.op == nullptr) return absl::OkStatus();
    node.op = std::move(binding.op);
    for (const int input : binding.absorbed_inputs) {
      if (!operands.info().has_input(input)) continue;
      const ValueId original = node.inputs[input];
      node.inputs[input] = graph.AddValue(graph.values[original].WithoutContent());
      readers.Leave(original);
    }
    return absl::OkStatus();
  }

  bool rewrites_;
  const RunControl& load_;
  FoldingBudget folding_;
  Serial serial_{[this] { return folding_.control().Interrupted(); }};
  RunEnvironment environment_;
  PackingScope packing_;
  int64_t winograd_budget_ = kWinogradAllowance;
  // The addresses of the constants that more than one ValueId holds.
  absl::flat_hash_set<const void*> aliased_;
};

}  // namespace

absl::Status Compile(Graph& graph, bool rewrites, const ModelLimits& limits,
                     const RunEnvironment& load, Precision precision) {
  Compiler compiler(rewrites, limits, load, precision);
  compiler.TrackConstants(graph);
  return compiler.Compile(graph);
}

void CompactValues(Graph& graph) {
  std::deque<ValueInfo> kept;
  std::vector<ValueId> renumbered(graph.values.size(), kNoValue);
  const auto keep = [&](std::span<ValueId> ids) {
    for (ValueId& id : ids) {
      if (id == kNoValue) continue;
      if (renumbered[id] == kNoValue) {
        renumbered[id] = static_cast<ValueId>(kept.size());
        kept.push_back(std::move(graph.values[id]));
      }
      id = renumbered[id];
    }
  };
  keep(graph.inputs);
  for (Node& node : graph.nodes) {
    keep(node.inputs);
    keep(node.outputs);
  }
  keep(graph.outputs);
  graph.values = std::move(kept);
}

int64_t BookkeepingBytes(const Graph& graph) {
  constexpr int64_t kTypicalOperatorBytes = 128;
  auto bytes = static_cast<int64_t>(graph.values.size() * sizeof(ValueInfo));
  for (const Node& node : graph.nodes) {
    bytes += sizeof(Node) + kTypicalOperatorBytes + node.place.size() +
             (node.inputs.size() + node.outputs.size()) * sizeof(ValueId);
    for (const auto& subgraph : node.subgraphs) bytes += BookkeepingBytes(subgraph->graph);
  }
  return bytes;
}

}  // namespace onnxd
