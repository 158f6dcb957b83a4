#include "engine/import/nodes/node_import.h"

#include <onnx/defs/schema.h>

#include "absl/strings/str_cat.h"
#include "engine/base/setting_names.h"
#include "engine/base/text.h"
#include "engine/import/graph_import.h"
#include "engine/import/nodes/attribute_forms.h"
#include "engine/import/nodes/functions.h"
#include "engine/import/nodes/node_emit.h"
#include "engine/import/nodes/node_repairs.h"
#include "engine/import/nodes/node_signature.h"
#include "engine/import/nodes/schemas.h"
#include "engine/import/places.h"
#include "engine/ops/common/function_operator.h"
#include "engine/ops/common/input_shapes.h"

namespace onnxd {
namespace {

using onnx::AttributeProto;

class NodeImport {
 public:
  NodeImport(ImportState& state, Scope& scope, onnx::NodeProto& proto, const Place& place)
      : state_(state), log_(state.log), scope_(scope), proto_(proto), place_(place) {}

  // Returns a value for each output, or an empty list after logging an error.
  ValueIds Run(NodeList& added) {
    const std::string domain(CanonicalDomain(proto_.domain()));
    const auto function = state_.functions.find({domain, proto_.op_type(), proto_.overload()});
    if (function != state_.functions.end()) {
      ResolveInputs(0);
      return ExpandLocalFunction(state_, scope_, {proto_, place_, node_.inputs}, function->second);
    }

    const std::optional<Signature> signature = ResolveOperator(scope_, proto_, place_, log_);
    if (signature && signature->schema != nullptr) {
      RepairNode(state_, scope_, *signature->schema, proto_, place_, added);
      NodeList none;
      for (onnx::NodeProto& node : added) ImportNode(state_, scope_, node, place_, none);
    }
    ResolveInputs(signature && signature->schema ? signature->schema->min_input() : 0);
    if (!signature) return {};
    signature_ = *signature;
    node_.op_type = proto_.op_type();
    node_.domain = domain;
    node_.version = signature_.version;
    node_.place = place_.text;
    const int most_outputs = schema() ? schema()->max_output() : signature_.spec->max_outputs;
    while (proto_.output_size() > most_outputs && proto_.output().rbegin()->empty()) {
      proto_.mutable_output()->RemoveLast();
    }

    const bool attributes_valid = DecodeAttributes();
    if (!CheckArity(signature_, proto_, Operands().inputs, place_, log_)) return {};
    valid_ &= CheckOperandTypes();
    if (!attributes_valid) return {};
    if (Is(kOnnxDomain, "Constant")) return ImportConstant();
    if (Is(kOnnxDomain, "Identity")) return valid_ ? node_.inputs : ValueIds();
    if (Is(kOnnxDomain, "CastLike") && valid_) {
      // Only the type of the second input matters. Dropping that input lets the node be folded.
      const DType type = graph().values[node_.inputs[1]].dtype;
      const absl::StatusOr<Tensor> empty = Tensor::Allocate(type, Shape{0});
      if (empty.ok()) node_.inputs[1] = graph().AddConstant(*empty);
    }
    return ImportOperator();
  }

 private:
  Graph& graph() const { return scope_.graph(); }
  const onnx::OpSchema* schema() const { return signature_.schema; }
  NodeOperands Operands() const { return {node_, graph().values}; }
  bool Is(std::string_view domain, std::string_view name) const {
    return node_.domain == domain && node_.op_type == name;
  }

  // Inputs that are left out at the end are dropped, down to `least`.
  void ResolveInputs(int least) {
    for (int i = 0; i < proto_.input_size(); ++i) {
      const std::string& name = proto_.input(i);
      std::optional<ValueId> id = name.empty() ? kNoValue : scope_.Find(name);
      if (!id) {
        log_.Error("value-undefined", place_,
                   absl::StrCat("input ", i, " is ", Quoted(name),
                                ", but no node, input or initializer has that name"));
        id = graph().AddValue();
        scope_.Presume(name, *id);
      }
      node_.inputs.push_back(*id);
      valid_ &= *id == kNoValue || !IsInvalid(graph().values[*id]);
    }
    while (std::ssize(node_.inputs) > least && node_.inputs.back() == kNoValue)
      node_.inputs.pop_back();
  }

  // Maps exist only between a model's input and the two operators that read one, and between ZipMap
  // and a model's output.
  bool CheckOperandTypes() {
    const GraphDraft& draft = scope_.draft();
    const bool reads_map = Is(kMlDomain, "DictVectorizer") || Is(kMlDomain, "CastMap");
    for (const ValueId id : node_.inputs) {
      if (id == kNoValue || IsInvalid(graph().values[id]) || Is(kOnnxDomain, "Identity")) continue;
      if (draft.map_values.contains(id) == reads_map && !draft.class_labels.contains(id)) continue;
      log_.Error("input-type-mismatch", place_,
                 reads_map ? "its input must be a map that is one of the model's own inputs"
                           : "its input is a map, which only DictVectorizer and CastMap read");
      return false;
    }
    if (!reads_map) return CheckInputTypes(signature_, proto_, Operands().inputs, place_, log_);
    const auto values = draft.map_values.find(node_.inputs[0]);
    node_.inputs.push_back(values != draft.map_values.end() ? values->second : node_.inputs[0]);
    return true;
  }

  // Exporters keep notes of their own in attributes that start with two underscores.
  static bool IsNote(const std::string& name) {
    return name.starts_with("__") || name == "consumed_inputs";
  }

  bool DecodeAttributes() {
    bool valid = true;
    for (int i = 0; i < proto_.attribute_size(); ++i) {
      if (!IsNote(proto_.attribute(i).name())) valid &= DecodeGivenAttribute(i);
    }
    if (schema() == nullptr) return valid;
    std::map<std::string_view, const onnx::OpSchema::Attribute*> sorted;
    for (const auto& [name, formal] : schema()->attributes()) sorted[name] = &formal;
    for (const auto& [name, formal] : sorted) {
      if (AttributeIndex(name)) continue;
      if (formal->required && !IsNote(formal->name)) {
        log_.Error("attribute-missing", place_,
                   absl::StrCat("attribute ", Quoted(name), " is required, but is missing"));
        valid = false;
      } else if (formal->default_value.has_type()) {
        AttributeProto standard = formal->default_value;
        std::optional<Attribute> value = DecodeAttribute(standard, state_.decoder, place_, log_);
        if (value) node_.attributes.emplace_back(name, *std::move(value));
      }
    }
    return valid;
  }

  bool DecodeGivenAttribute(int index) {
    AttributeProto& attribute = *proto_.mutable_attribute(index);
    const std::string name = attribute.name();
    Place place = AttributePlace(place_, proto_, index);
    // A Constant's tensor is known by the name of its output.
    if (Is(kOnnxDomain, "Constant") && proto_.output_size() == 1 && !proto_.name().empty()) {
      absl::StrAppend(&place.text, " of the constant ", Quoted(proto_.output(0)));
    }
    if (!attribute.ref_attr_name().empty()) {
      log_.Error("attribute-invalid", place,
                 "it refers to a function's attribute outside a function");
      return false;
    }
    AttributeForm expected = AttributeProto::UNDEFINED;
    if (schema() != nullptr) {
      const onnx::OpSchema* owner =
          schema()->attributes().contains(name) ? schema() : SchemaWithAttribute(*schema(), name);
      if (owner == nullptr) {
        log_.Error("attribute-unknown", place,
                   absl::StrCat(node_.op_type, " has no such attribute in any opset"),
                   "Correct its name, or remove it if it means nothing");
        return false;
      }
      expected = owner->attributes().at(name).type;
    }
    if (!NormalizeAttribute(attribute, expected, state_.decoder, place, log_)) return false;
    if (expected == AttributeProto::GRAPH) return true;
    std::optional<Attribute> value = DecodeAttribute(attribute, state_.decoder, place, log_);
    if (!value) return false;
    if (node_.domain == kMlDomain) TakeAsWeights(attribute, *value);
    node_.attributes.emplace_back(name, *std::move(value));
    given_.push_back(index);
    return true;
  }

  // The operators of classical machine learning keep their whole model in attributes.
  void TakeAsWeights(AttributeProto& attribute, const Attribute& value) {
    if (const auto* tensor = std::get_if<Tensor>(&value)) state_.CountParameters(*tensor);
    if (const auto* floats = std::get_if<std::vector<float>>(&value)) {
      state_.CountParameters(
          Tensor::Borrow(DType::kFloat32, Shape{std::ssize(*floats)}, floats->data()));
    }
    if (KeepsProtos(state_, scope_)) return;
    AttributeProto hollow;
    hollow.set_name(attribute.name());
    hollow.Swap(&attribute);
  }

  std::optional<int> AttributeIndex(std::string_view name) const {
    for (int i = 0; i < proto_.attribute_size(); ++i) {
      if (proto_.attribute(i).name() == name) return i;
    }
    return std::nullopt;
  }

  void WarnOfOtherOpset(size_t given) {
    const std::string& name = node_.attributes[given].first;
    if (schema() == nullptr || schema()->attributes().contains(name)) return;
    log_.Warn("attribute-of-other-opset", AttributePlace(place_, proto_, given_[given]),
              "it belongs to another opset than this one", "It is read as it is defined there");
  }

  ValueIds ImportConstant() {
    if (given_.size() != 1) {
      log_.Error(given_.empty() ? "attribute-missing" : "attribute-ambiguous", place_,
                 absl::StrCat("it must have exactly one value attribute, but has ", given_.size()));
      return {};
    }
    WarnOfOtherOpset(0);
    const absl::StatusOr<Tensor> tensor = AttributeAsTensor(node_.attributes[0].second);
    if (!tensor.ok()) {
      log_.Fail("attribute-invalid", place_, tensor.status());
      return {};
    }
    if (!scope_.is_builtin) state_.CountParameters(*tensor);
    if (scope_.in_function) scope_.literals.insert(proto_.output(0));
    return {graph().AddConstant(*tensor)};
  }

  ValueIds ImportOperator() {
    const OperatorSpec* spec = signature_.spec;
    const NodeOperands operands = Operands();
    const bool is_typed = valid_ && spec && operands.info().has_input(spec->typed_input);
    const DType type = is_typed ? operands.inputs[spec->typed_input]->dtype : DType::kUndefined;
    const std::optional<DType> compute_type = is_typed ? ComputeType(*spec, type) : type;
    if (spec == nullptr || !compute_type || HasScaleOfOtherType(type))
      return ImportAsFunction(type);

    ValueIds results;
    for (const std::string& name : proto_.output()) {
      results.push_back(name.empty() ? kNoValue : graph().AddValue());
    }
    node_.outputs = results;
    const std::vector<DType> narrow_types = UpcastOperands(type, *compute_type);
    if (!MakeOperator() || !valid_) return {};
    const ValueIds wide_results = node_.outputs;
    if (Is(kMlDomain, "ZipMap")) NoteClassLabels(results[0]);
    const ValueIds computed = EmitOperator();
    if (computed.empty()) return {};
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i] != wide_results[i] && graph().values[computed[i]].dtype == *compute_type) {
        EmitCast(state_, scope_.draft(), computed[i], narrow_types[i], results[i], place_);
      } else {
        results[i] = computed[i];
      }
    }
    return results;
  }

  // Adds the node to the graph, or the body that defines it, and returns the outputs.
  ValueIds EmitOperator() {
    if (const auto* function = node_.As<FunctionOperator>()) {
      return ExpandFunctionOperator(state_, scope_, {proto_, place_, node_.inputs}, *function);
    }
    ValueIds outputs = node_.outputs;
    EmitNode(state_, scope_.draft(), std::move(node_), place_);
    return outputs;
  }

  // RMSNormalization's result has the type of its scale. The kernel takes one type for both, which
  // upcasting gives only to a 16-bit input.
  bool HasScaleOfOtherType(DType type) const {
    if (!valid_ || !Is(kOnnxDomain, "RMSNormalization")) return false;
    const DType scale = graph().values[node_.inputs[1]].dtype;
    return IsHalf(type) ? scale == DType::kFloat64 : scale != type;
  }

  // The function bodies of the gated activations would broadcast, which their definitions forbid.
  absl::Status CheckGateShape() const {
    if (!Is(kOnnxDomain, "SwiGLU") && !Is(kOnnxDomain, "GeGLU")) return absl::OkStatus();
    const ValueInfo& gate = graph().values[node_.inputs[0]];
    const ValueInfo& linear = graph().values[node_.inputs[1]];
    if (!gate.has_rank || !linear.has_rank || scope_.draft().unreachable) return absl::OkStatus();
    return CheckShape("input B", linear.shape, gate.shape);
  }

  ValueIds ImportAsFunction(DType unserved_type) {
    if (!valid_) return {};
    if (const absl::Status fits = CheckGateShape(); !fits.ok()) {
      log_.Fail("node-inputs-invalid", place_, fits);
      return {};
    }
    if (schema() != nullptr) {
      for (size_t i = 0; i < given_.size(); ++i) WarnOfOtherOpset(i);
      if (auto results =
              ExpandSchemaFunction(state_, scope_, {proto_, place_, node_.inputs}, *schema())) {
        return *std::move(results);
      }
    }
    if (signature_.spec == nullptr) {
      log_.Error("unsupported-feature", place_,
                 absl::StrCat("ONNX defines no way to compute it with these attributes",
                              DescribeInputs(Operands().info())));
    } else {
      log_.Error(
          "unsupported-type", place_,
          absl::StrFormat("onnxd runs %s on %s, but not on %v", node_.op_type,
                          ServedTypes(*signature_.spec, schema()).ToString(), unserved_type));
    }
    return {};
  }

  // Casts the inputs that the operator takes only in a wider type, and gives the node new outputs
  // in the place of those that must be cast back. Returns the type of each such output.
  std::vector<DType> UpcastOperands(DType type, DType wide) {
    std::vector<DType> narrow_types(node_.outputs.size());
    if (type == wide) return narrow_types;
    const auto constraint_of = [&](int input) {
      return schema() ? InputParameter(*schema(), input).constraint : DTypeName(type);
    };
    absl::flat_hash_map<std::string_view, DType> upcast_from;
    const std::string_view typed_constraint = constraint_of(signature_.spec->typed_input);
    for (int i = 0; i < std::ssize(node_.inputs); ++i) {
      ValueId& id = node_.inputs[i];
      if (id == kNoValue) continue;
      const DType own = graph().values[id].dtype;
      if (IsHalf(type) ? !IsHalf(own) : own != type || constraint_of(i) != typed_constraint)
        continue;
      upcast_from.try_emplace(constraint_of(i), own);
      const ValueId narrow = std::exchange(id, graph().AddValue());
      EmitCast(state_, scope_.draft(), narrow, wide, id, place_);
    }
    for (int i = 0; i < std::ssize(node_.outputs); ++i) {
      const auto found =
          upcast_from.find(schema() ? OutputParameter(*schema(), i).constraint : typed_constraint);
      if (node_.outputs[i] == kNoValue || found == upcast_from.end()) continue;
      narrow_types[i] = found->second;
      node_.outputs[i] = graph().AddValue();
    }
    return narrow_types;
  }

  bool MakeOperator() {
    std::vector<ValueId> captured;
    bool subgraphs_valid = true;
    const auto import_subgraph = [&](std::string_view name, std::span<const ValueInfo> inputs) {
      std::shared_ptr<Subgraph> subgraph;
      if (const std::optional<int> index = AttributeIndex(name)) {
        subgraph =
            ImportSubgraph(state_, scope_, *proto_.mutable_attribute(*index)->mutable_g(), inputs,
                           IsRuledOut(name), SubgraphPlace(place_, proto_, *index), captured);
      }
      subgraphs_valid &= subgraph != nullptr;
      return node_.subgraphs.emplace_back(std::move(subgraph));
    };
    const NodeOperands operands = Operands();
    NodeReader reader(operands.info(), node_.version, node_.attributes, import_subgraph);
    OperatorOr op = signature_.spec->make(reader);
    if (!subgraphs_valid) return false;
    reader.Refuse(op.status());
    for (const absl::Status& error : reader.faults()) log_.Fail("attribute-invalid", place_, error);
    if (!reader.faults().empty()) return false;

    bool all_read = true;
    for (size_t i = 0; i < given_.size(); ++i) {
      if (reader.WasRead(i)) {
        WarnOfOtherOpset(i);
        continue;
      }
      all_read = false;
      const bool in_schema = schema() && schema()->attributes().contains(node_.attributes[i].first);
      log_.Error(in_schema || !schema() ? "unsupported-attribute" : "attribute-unknown",
                 AttributePlace(place_, proto_, given_[i]),
                 in_schema || !schema()
                     ? "onnxd does not know what it does here, and will not guess"
                     : "it belongs to another opset than this one, and could change the result");
    }
    node_.op = *std::move(op);
    node_.inputs.insert(node_.inputs.end(), captured.begin(), captured.end());
    return all_read;
  }

  // True for the branch of an If that its constant condition never takes.
  bool IsRuledOut(std::string_view branch) const {
    if (!Is(kOnnxDomain, "If")) return false;
    const Tensor& condition = graph().values[node_.inputs[0]].constant;
    return condition.dtype() == DType::kBool && condition.size() == 1 &&
           (condition.IntAt(0) != 0) != (branch == "then_branch");
  }

  void NoteClassLabels(ValueId result) {
    for (const auto& [name, attribute] : node_.attributes) {
      const Tensor labels = AttributeAsTensor(attribute).value_or(Tensor());
      if (labels.size() > 0) scope_.draft().class_labels[result] = labels;
    }
  }

  ImportState& state_;
  FindingLog& log_;
  Scope& scope_;
  onnx::NodeProto& proto_;
  const Place& place_;
  Signature signature_;
  Node node_;
  // The index in the proto of each of the node's first attributes; the rest are defaults.
  std::vector<int> given_;
  // False once an input is invalid or of the wrong type. The attributes are still checked.
  bool valid_ = true;
};

// False, with an error in the log, if one more node would exceed a limit.
bool AdmitNode(ImportState& state, const Place& place) {
  if (++state.nodes > state.limits.max_nodes) {
    state.log.Error(
        "limit-nodes", place,
        absl::StrCat("the model, with its functions expanded, has more nodes than ",
                     SettingName(Setting::kMaxNodes), ", which is ", state.limits.max_nodes));
    return false;
  }
  constexpr int64_t kBlockBytes = 1 << 20;
  state.unreserved_bytes += int64_t{sizeof(Node) + sizeof(ValueInfo)} + std::ssize(place.text);
  if (state.unreserved_bytes < kBlockBytes) return true;
  absl::StatusOr<Reservation> block = Reservation::Make(std::exchange(state.unreserved_bytes, 0));
  if (!block.ok()) {
    state.log.Fail(
        "limit-memory", place,
        At(absl::StrCat("after ", state.nodes, " nodes, with functions expanded"), block.status()));
    return false;
  }
  state.node_memory.push_back(*std::move(block));
  return true;
}

}  // namespace

void ImportNode(ImportState& state, Scope& scope, onnx::NodeProto& proto, const Place& place,
                NodeList& added) {
  if (!AdmitNode(state, place)) {
    state.abandoned = true;
    return;
  }
  const ValueIds results = NodeImport(state, scope, proto, place).Run(added);
  for (int i = 0; i < proto.output_size(); ++i) {
    const std::string& name = proto.output(i);
    if (name.empty()) continue;
    const bool taken = scope.Defines(name);
    if (taken) {
      state.log.Error(
          "value-defined-twice", place,
          absl::StrCat("its output ", Quoted(name),
                       " is already an input, an initializer or another node's output"));
    }
    taken || results.empty() ? scope.DefineInvalid(name) : scope.Define(name, results[i]);
  }
}

}  // namespace onnxd
