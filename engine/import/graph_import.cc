#include "engine/import/graph_import.h"

#include "absl/strings/str_cat.h"
#include "engine/base/setting_names.h"
#include "engine/base/text.h"
#include "engine/import/declarations.h"
#include "engine/import/nodes/float64_repairs.h"
#include "engine/import/nodes/node_import.h"
#include "engine/import/places.h"
#include "engine/import/tensors/type_protos.h"

namespace onnxd {
namespace {

void CheckDeclarations(ImportState& state, Scope& scope, const std::string& name,
                       const Place& graph_place) {
  const auto found = scope.declarations.find(name);
  if (found == scope.declarations.end() || !scope.Defines(name)) return;
  const ValueId id = scope.Find(name).value_or(kNoValue);
  if (id == kNoValue || scope.draft().class_labels.contains(id)) return;
  ValueInfo& actual = scope.graph().values[id];
  for (const auto& [proto, field, index] : found->second) {
    if (IsInvalid(actual)) {
      // The declared type lets the nodes after a refused one be checked too.
      const absl::StatusOr<ValueInfo> declared = ReadType(proto->type());
      if (declared.ok() && declared->is_tensor() && field == "value_info")
        actual.dtype = declared->dtype;
      break;
    }
    const bool is_model_output = field == "output" && state.subgraph_depth == 0;
    const Place place = ValuePlace(graph_place, field, name, index);
    CheckDeclaration(*proto, actual, is_model_output, place, state.log);
  }
  scope.declarations.erase(found);
}

// False if the initializer repeats an earlier one, and should go from the repaired file.
bool DefineInitializer(ImportState& state, Scope& scope, const std::string& name,
                       const Tensor& tensor, const Place& place) {
  if (!scope.Defines(name)) {
    scope.Define(name, tensor ? scope.graph().AddConstant(tensor) : scope.graph().AddValue());
    state.CountParameters(tensor);
    return true;
  }
  const ValueInfo& earlier = scope.graph().values[scope.Find(name).value_or(kNoValue)];
  if (!tensor || IsInvalid(earlier)) return true;
  if (Identical(earlier.constant, tensor)) {
    state.log.Warn("initializer-repeated", place, "an earlier initializer has the same name",
                   "They hold the same values, so one is kept");
    return false;
  }
  state.log.Error("value-defined-twice", place,
                  "an earlier initializer has the same name and different values");
  scope.DefineInvalid(name);
  return true;
}

// Up to IR 3, every initializer must be a graph input too. Adds the inputs that are missing.
void ListInitializersAsInputs(ImportState& state, Scope& scope, onnx::GraphProto& proto,
                              const Place& place) {
  absl::flat_hash_set<std::string> listed;
  for (const onnx::ValueInfoProto& input : proto.input()) listed.insert(input.name());
  for (int i = 0; i < proto.initializer_size(); ++i) {
    const std::string& name = proto.initializer(i).name();
    const ValueInfo& info = scope.graph().values[scope.Find(name).value_or(kNoValue)];
    if (IsInvalid(info) || !listed.insert(name).second) continue;
    state.log.Warn("initializer-not-an-input", ValuePlace(place, "initializer", name, i),
                   absl::StrCat("IR ", state.summary.ir_version,
                                " requires it among the graph's inputs, but it is not listed"),
                   "It is read as a constant, like those that are listed");
    onnx::ValueInfoProto& input = *proto.add_input();
    input.set_name(name);
    WriteType(info, *input.mutable_type());
  }
}

}  // namespace

void ImportNodes(ImportState& state, Scope& scope, NodeList& nodes, const Place& owner) {
  const auto place_of = [&](int index) {
    return scope.is_builtin ? owner : NodePlace(owner, nodes[index], index, scope.opsets());
  };
  std::vector<std::string> cut_values;
  const std::vector<int> order = OrderNodes(nodes, place_of, state.log, cut_values);
  for (const std::string& name : cut_values) scope.Presume(name, scope.graph().AddValue());

  // Repairs may add nodes around the one that they repair, so a list that is kept is rebuilt.
  NodeList repaired;
  const bool rebuilds = KeepsProtos(state, scope);
  if (!scope.in_function) scope.graph().nodes.reserve(order.size());
  for (const int index : order) {
    state.abandoned |= state.control.Interrupted();
    if (state.abandoned) return;
    NodeList added;
    ImportNode(state, scope, nodes[index], place_of(index), added);
    NodeList casts = RepairFloat64Outputs(state, scope, nodes[index], owner);
    for (onnx::NodeProto& cast : casts) {
      ImportNode(state, scope, cast, place_of(index), added);
      CheckDeclarations(state, scope, cast.output(0), owner);
    }
    for (const std::string& name : nodes[index].output()) {
      CheckDeclarations(state, scope, name, owner);
    }
    if (!rebuilds) {
      onnx::NodeProto().Swap(&nodes[index]);
      continue;
    }
    for (onnx::NodeProto& node : added) repaired.Add(std::move(node));
    repaired.Add(std::move(nodes[index]));
    for (onnx::NodeProto& cast : casts) repaired.Add(std::move(cast));
  }
  if (rebuilds) nodes.Swap(&repaired);
}

void ImportConstants(ImportState& state, Scope& scope, onnx::GraphProto& proto,
                     const Place& place) {
  // Declarations are not checked in a function, where each call has other shapes, nor in a branch
  // that is never taken.
  if (!scope.in_function && !scope.draft().unreachable) {
    for (int i = 0; i < proto.value_info_size(); ++i) {
      onnx::ValueInfoProto* info = proto.mutable_value_info(i);
      scope.declarations[info->name()].push_back({info, "value_info", i});
    }
    for (int i = 0; i < proto.output_size(); ++i) {
      scope.declarations[proto.output(i).name()].push_back({proto.mutable_output(i), "output", i});
    }
  }

  int kept = 0;
  for (int i = 0; i < proto.initializer_size(); ++i) {
    onnx::TensorProto& initializer = *proto.mutable_initializer(i);
    const Place at = ValuePlace(place, "initializer", initializer.name(), i);
    const Tensor tensor = state.decoder.Decode(initializer, at);
    if (!KeepsProtos(state, scope)) ReleasePayload(initializer);
    const bool keep = DefineInitializer(state, scope, initializer.name(), tensor, at);
    CheckDeclarations(state, scope, initializer.name(), place);
    if (keep) proto.mutable_initializer()->SwapElements(kept++, i);
  }
  proto.mutable_initializer()->DeleteSubrange(kept, proto.initializer_size() - kept);
  if (state.summary.ir_version >= 1 && state.summary.ir_version <= 3 && !scope.in_function) {
    ListInitializersAsInputs(state, scope, proto, place);
  }

  for (int i = 0; i < proto.sparse_initializer_size(); ++i) {
    const std::string name = proto.sparse_initializer(i).values().name();
    const Place at = ValuePlace(place, "sparse_initializer", name, i);
    DefineInitializer(state, scope, name,
                      state.decoder.Decode(*proto.mutable_sparse_initializer(i), at), at);
    CheckDeclarations(state, scope, name, place);
  }
}

void ImportOutputs(ImportState& state, Scope& scope, onnx::GraphProto& proto, const Place& place) {
  for (int i = 0; i < proto.output_size(); ++i) {
    const std::string& name = proto.output(i).name();
    ValueId id = scope.Find(name).value_or(kNoValue);
    if (id == kNoValue) {
      if (!state.abandoned) {
        state.log.Error("value-undefined", ValuePlace(place, "output", name, i),
                        "no node, input or initializer has that name");
      }
      id = scope.graph().AddValue();
    }
    scope.graph().outputs.push_back(id);
    CheckDeclarations(state, scope, name, place);
  }
}

std::shared_ptr<Subgraph> ImportSubgraph(ImportState& state, Scope& outer, onnx::GraphProto& proto,
                                         std::span<const ValueInfo> inputs, bool unreachable,
                                         const Place& place, std::vector<ValueId>& captured) {
  if (state.subgraph_depth >= state.limits.max_subgraph_depth) {
    state.log.Error(
        "limit-subgraph-depth", place,
        absl::StrCat("subgraphs nest more deeply than ", SettingName(Setting::kMaxSubgraphDepth),
                     ", which is ", state.limits.max_subgraph_depth));
    return nullptr;
  }
  ++state.subgraph_depth;
  GraphDraft draft;
  draft.unreachable = unreachable || outer.draft().unreachable;
  Scope scope(draft, outer.opsets(), &outer);
  scope.in_function = outer.in_function;
  scope.is_builtin = outer.is_builtin;
  ImportConstants(state, scope, proto, place);

  // IR 3 lists the initializers among the inputs too.
  std::vector<const onnx::ValueInfoProto*> fed;
  for (const onnx::ValueInfoProto& input : proto.input()) {
    if (proto.input_size() == std::ssize(inputs) || !scope.Defines(input.name()))
      fed.push_back(&input);
  }
  const bool fits = fed.size() == inputs.size();
  if (!fits) {
    state.log.Error("subgraph-mismatch", place,
                    absl::StrCat("the node gives it ", Counted(std::ssize(inputs), "input"),
                                 ", but it declares ", fed.size()));
  }
  for (size_t i = 0; i < fed.size(); ++i) {
    ValueInfo info = fits ? inputs[i] : ValueInfo();
    // A loop may declare as optional what starts out as a plain value.
    info.optional |= fed[i]->type().has_optional_type();
    scope.Define(fed[i]->name(), draft.AddInputLike(info));
  }
  ImportNodes(state, scope, *proto.mutable_node(), place);
  ImportOutputs(state, scope, proto, place);
  --state.subgraph_depth;

  const auto is_invalid = [&](ValueId id) { return IsInvalid(draft.graph.values[id]); };
  if (!fits || std::ranges::any_of(draft.graph.outputs, is_invalid)) return nullptr;
  auto subgraph = std::make_shared<Subgraph>();
  subgraph->graph = std::move(draft.graph);
  subgraph->graph.RemoveUnused();
  subgraph->captures = static_cast<int>(draft.captured.size());
  captured.insert(captured.end(), draft.captured.begin(), draft.captured.end());
  return subgraph;
}

}  // namespace onnxd
