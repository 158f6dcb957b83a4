// The state of one import, and the value names in scope at each point of it.
#pragma once

#include <onnx/onnx_pb.h>

#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "engine/base/memory.h"
#include "engine/graph/folding.h"
#include "engine/graph/graph.h"
#include "engine/graph/report.h"
#include "engine/import/finding_log.h"
#include "engine/import/nodes/folded_weights.h"
#include "engine/import/nodes/opsets.h"
#include "engine/import/tensors/tensor_decoder.h"

namespace onnxd {

struct LocalFunction {
  onnx::FunctionProto* proto = nullptr;
  Place place;
  Opsets opsets;
  bool being_expanded = false;
};

// Shared by all the graphs of one model.
struct ImportState {
  const ModelLimits& limits;
  FindingLog& log;
  TensorDecoder decoder;
  FoldingBudget folding;
  // The load's own deadline and cancellation flag, without the time limit on constant folding.
  RunControl control;
  ModelSummary& summary;
  // True to leave the model's proto whole, with every repair made in it.
  bool saves_model = false;
  // See AllowsFloat64Repairs.
  bool repairs_float64 = false;
  // By domain, name and overload.
  std::map<std::tuple<std::string, std::string, std::string>, LocalFunction> functions;
  FoldedWeights folded_weights;
  int64_t nodes = 0;
  // Function expansion can turn a small file into a million nodes, so nodes count against the
  // memory budget while the model is read. Memory is reserved in blocks; `unreserved_bytes` is the
  // amount used since the last block.
  std::vector<Reservation> node_memory;
  int64_t unreserved_bytes = 0;
  // The remaining budget for expanded function bodies: a generous 1 KiB for each node allowed.
  int64_t expansion_bytes_left = MultiplySizes(limits.max_nodes, 1024);
  int64_t new_names = 0;
  int subgraph_depth = 0;
  int function_depth = 0;
  // Set when a limit is hit after which all further findings would be follow-on errors.
  bool abandoned = false;

  void CountParameters(const Tensor& tensor) {
    summary.parameters += tensor.size();
    summary.parameter_bytes += tensor.byte_size();
  }
};

// A graph while it is being built.
struct GraphDraft {
  Graph graph;
  // The values of the enclosing graph that this one reads, in the order of its last inputs.
  std::vector<ValueId> captured;
  // Maps the enclosing graph's values and symbols to their counterparts in this graph.
  absl::flat_hash_map<ValueId, ValueId> adopted_values;
  absl::flat_hash_map<int64_t, int64_t> adopted_symbols;
  // A map input is represented by its keys tensor. This maps that to its values tensor.
  absl::flat_hash_map<ValueId, ValueId> map_values;
  // The labels of each ZipMap result.
  absl::flat_hash_map<ValueId, Tensor> class_labels;
  // True in a branch that a constant condition rules out, where shape mismatches are tolerated.
  bool unreachable = false;

  // Adds an input that is like a value of the enclosing graph.
  ValueId AddInputLike(const ValueInfo& outer);
};

// A value whose error has been reported has no type. Nodes that read it add no findings.
inline bool IsInvalid(const ValueInfo& info) { return info.dtype == DType::kUndefined; }

// The names of one graph, or of one call of a function, whose nodes join its caller's graph.
class Scope {
 public:
  Scope(GraphDraft& draft, const Opsets& opsets, Scope* outer)
      : draft_(draft), opsets_(opsets), outer_(outer) {}

  GraphDraft& draft() const { return draft_; }
  Graph& graph() const { return draft_.graph; }
  const Opsets& opsets() const { return opsets_; }

  // Looks up a name here and then in the enclosing scopes, capturing a value found in an outer
  // graph. kNoValue is a function's omitted input.
  std::optional<ValueId> Find(std::string_view name);
  bool Defines(std::string_view name) const { return names_.contains(name); }
  void Define(std::string_view name, ValueId id) { names_[name] = id; }
  void DefineInvalid(std::string_view name) { Define(name, graph().AddValue()); }
  // `from` must be defined in this scope.
  void Rename(std::string_view from, std::string_view to) {
    Define(to, names_.extract(from).mapped());
  }
  // Binds a name to a placeholder value until the name is defined.
  void Presume(std::string_view name, ValueId id) { presumed_[name] = id; }

  // What the file declares of this scope's values, by name.
  struct Declaration {
    onnx::ValueInfoProto* proto;
    std::string_view field;
    int index;
  };
  absl::flat_hash_map<std::string, absl::InlinedVector<Declaration, 1>> declarations;

  // True in a function's body, which may be read again for another call.
  bool in_function = false;
  // In such a body, the outputs of its own Constant nodes: they are the same in every call.
  absl::flat_hash_set<std::string> literals;
  // True for ONNX's own function bodies, whose errors are reported for the node that they define.
  bool is_builtin = false;

 private:
  GraphDraft& draft_;
  const Opsets& opsets_;
  Scope* outer_;
  absl::flat_hash_map<std::string, ValueId> names_;
  absl::flat_hash_map<std::string, ValueId> presumed_;
};

// Whether the protos in this scope will be read again, for another call or to be saved. If not,
// each is freed once it is imported.
inline bool KeepsProtos(const ImportState& state, const Scope& scope) {
  return state.saves_model || scope.in_function;
}

}  // namespace onnxd
