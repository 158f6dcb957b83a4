#include "engine/import/nodes/float64_repairs.h"

#include <onnx/defs/schema.h>

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/graph/operator_registry.h"
#include "engine/import/nodes/node_repairs.h"
#include "engine/import/nodes/schemas.h"
#include "engine/import/places.h"

namespace onnxd {
namespace {

using enum DType;

bool Applies(const ImportState& state, const Scope& scope) {
  // Function bodies are not repaired: the repair would persist, and another call may bring other
  // types.
  return state.repairs_float64 && !scope.in_function && CanAddCast(scope);
}

// kUndefined for an absent or unknown value, and for one that is not a plain tensor.
DType TensorType(Scope& scope, const std::string& name) {
  const ValueId id = name.empty() ? kNoValue : scope.Find(name).value_or(kNoValue);
  if (id == kNoValue || scope.draft().class_labels.contains(id)) return kUndefined;
  const ValueInfo& info = scope.graph().values[id];
  return info.is_tensor() ? info.dtype : kUndefined;
}

DType DeclaredType(const onnx::ValueInfoProto& value) {
  return DTypeFromOnnx(value.type().tensor_type().elem_type()).value_or(kUndefined);
}

// ZipMap's scores are float32, so an output that holds them must be declared so. Returns whether a
// declaration said float64.
bool DeclareScoresAsFloat32(Scope& scope, const onnx::NodeProto& zip_map) {
  if (zip_map.output().empty()) return false;
  const auto declarations = scope.declarations.find(zip_map.output(0));
  if (declarations == scope.declarations.end()) return false;
  bool changed = false;
  for (const Scope::Declaration& declaration : declarations->second) {
    const onnx::TypeProto& map = declaration.proto->type().sequence_type().elem_type();
    if (map.map_type().value_type().tensor_type().elem_type() != onnx::TensorProto::DOUBLE)
      continue;
    auto& item = *declaration.proto->mutable_type()->mutable_sequence_type()->mutable_elem_type();
    item.mutable_map_type()->mutable_value_type()->mutable_tensor_type()->set_elem_type(
        onnx::TensorProto::FLOAT);
    changed = true;
  }
  return changed;
}

}  // namespace

bool AllowsFloat64Repairs(const onnx::GraphProto& graph) {
  const auto has_input = [&](DType type) {
    return std::ranges::count(graph.input(), type, DeclaredType) > 0;
  };
  const auto is_ml = [](const onnx::NodeProto& node) { return node.domain() == kMlDomain; };
  return std::ranges::any_of(graph.node(), is_ml) || (has_input(kFloat64) && !has_input(kFloat32));
}

void RepairFloat64Operands(ImportState& state, Scope& scope, const onnx::OpSchema& schema,
                           onnx::NodeProto& node, const Place& place, NodeList& added) {
  if (!Applies(state, scope)) return;
  const int inputs = std::min(node.input_size(), schema.max_input());
  absl::flat_hash_set<std::string_view> float64_constraints;
  for (int i = 0; i < inputs; ++i) {
    const Parameter parameter = InputParameter(schema, i);
    if (parameter.homogeneous && TensorType(scope, node.input(i)) == kFloat64) {
      float64_constraints.insert(parameter.constraint);
    }
  }
  const bool is_zip_map = schema.Name() == "ZipMap";
  // With float64 scores, the warning about the operand covers the declaration too.
  if (is_zip_map && DeclareScoresAsFloat32(scope, node) && float64_constraints.empty()) {
    state.log.Warn("output-float-width", place,
                   "its scores are declared as float64, but are float32",
                   "They are served as float32");
  }
  const DType given = is_zip_map ? kFloat64 : kFloat32;
  const DType due = is_zip_map ? kFloat32 : kFloat64;
  for (int i = 0; i < inputs; ++i) {
    const Parameter parameter = InputParameter(schema, i);
    if (!float64_constraints.contains(parameter.constraint) ||
        TensorType(scope, node.input(i)) != given) {
      continue;
    }
    state.log.Warn(
        "input-float-width", place,
        absl::StrFormat("input %d (%s) must be %v%s, but %s is %v", i, parameter.name, due,
                        is_zip_map ? "" : ", as another input is", Quoted(node.input(i)), given),
        absl::StrCat("It is cast to ", DTypeName(due)));
    node.set_input(i, AddCast(state, node.input(i), due, added).output(0));
  }
}

NodeList RepairFloat64Outputs(ImportState& state, Scope& scope, onnx::NodeProto& node,
                              const Place& graph_place) {
  NodeList casts;
  if (!Applies(state, scope) || state.subgraph_depth > 0) return casts;
  for (std::string& name : *node.mutable_output()) {
    const auto declarations = scope.declarations.find(name);
    if (declarations == scope.declarations.end()) continue;
    // Outputs are noted after value_info.
    const auto& [proto, field, index] = declarations->second.back();
    const DType declared = DeclaredType(*proto);
    const DType actual = TensorType(scope, name);
    if (field != "output" || DTypeSet{declared, actual} != DTypeSet{kFloat32, kFloat64}) continue;
    state.log.Warn("output-float-width", ValuePlace(graph_place, field, name, index),
                   absl::StrFormat("it is declared as %v, but is %v", declared, actual),
                   absl::StrCat("It is cast to ", DTypeName(declared)));
    // The node takes the Cast's new name, and the Cast the declared one.
    onnx::NodeProto& cast = AddCast(state, name, declared, casts);
    std::swap(name, *cast.mutable_output(0));
    cast.set_input(0, name);
    scope.Rename(cast.output(0), name);
  }
  return casts;
}

}  // namespace onnxd
