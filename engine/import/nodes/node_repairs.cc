#include "engine/import/nodes/node_repairs.h"

#include <onnx/defs/schema.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/import/nodes/attribute_forms.h"
#include "engine/import/nodes/float64_repairs.h"
#include "engine/import/nodes/node_signature.h"
#include "engine/import/nodes/schemas.h"
#include "engine/import/places.h"

namespace onnxd {
namespace {

using onnx::AttributeProto;

onnx::NodeProto& AddNode(ImportState& state, std::string_view op_type, std::string_view purpose,
                         NodeList& added) {
  onnx::NodeProto& node = *added.Add();
  node.set_op_type(op_type);
  node.add_output(absl::StrCat("repaired/", purpose, "_", state.new_names++));
  return node;
}

class NodeRepair {
 public:
  NodeRepair(ImportState& state, Scope& scope, const onnx::OpSchema& schema, onnx::NodeProto& node,
             const Place& place, NodeList& added)
      : state_(state), scope_(scope), schema_(schema), node_(node), place_(place), added_(added) {}

  void Run() {
    int kept = 0;
    for (int i = 0; i < node_.attribute_size(); ++i) {
      if (KeepAttribute(i, kept)) node_.mutable_attribute()->SwapElements(kept++, i);
    }
    node_.mutable_attribute()->DeleteSubrange(kept, node_.attribute_size() - kept);
    while (node_.input_size() > schema_.max_input() && MoveLastInputToAttribute()) {
      node_.mutable_input()->RemoveLast();
    }
    for (int i = 0; i < std::min(node_.input_size(), schema_.max_input()); ++i) {
      UpcastIndices(i);
      CastToFloat32(i);
    }
  }

 private:
  const ValueInfo* Input(int index) const {
    if (index >= node_.input_size() || node_.input(index).empty()) return nullptr;
    const ValueId id = scope_.Find(node_.input(index)).value_or(kNoValue);
    return id == kNoValue ? nullptr : &scope_.graph().values[id];
  }

  // Null unless the input is a constant. A repair to a function's body persists across calls, so
  // there the constant must be the same in every call.
  const Tensor* FixedInput(int index) const {
    const ValueInfo* input = Input(index);
    if (input == nullptr || !input->constant) return nullptr;
    return !scope_.in_function || scope_.literals.contains(node_.input(index)) ? &input->constant
                                                                               : nullptr;
  }

  // The attributes before `kept` are the ones that stay.
  bool KeepAttribute(int index, int kept) {
    AttributeProto& attribute = *node_.mutable_attribute(index);
    const std::string name = attribute.name();  // Normalizing may replace the attribute.
    const Place place = AttributePlace(place_, node_, index);
    // No operator has 64 attributes, so such a node is refused anyway. The cap avoids quadratic
    // time.
    for (int earlier = 0; earlier < std::min(kept, 64); ++earlier) {
      if (node_.attribute(earlier).name() != name) continue;
      if (node_.attribute(earlier).SerializeAsString() == attribute.SerializeAsString()) {
        state_.log.Warn("attribute-repeated", place, "it is given twice",
                        "They agree, so one is kept");
      } else {
        state_.log.Error("attribute-ambiguous", place, "it is given twice, with different values");
        // Swap, so that one large attribute is not compared repeatedly.
        node_.mutable_attribute()->SwapElements(earlier, index);
      }
      return false;
    }
    if (name == "spatial" && attribute.has_i() && attribute.i() == 0 && HasChannelParameters()) {
      state_.log.Warn("batch-norm-not-spatial", place,
                      "it is 0, which asks for parameters for each element of an image, but there "
                      "is one for each channel",
                      "They are applied to whole channels, as if it were 1");
      return false;
    }
    if (schema_.attributes().contains(name)) return true;
    const onnx::OpSchema* other = SchemaWithAttribute(schema_, name);
    if (other == nullptr) return true;
    const onnx::OpSchema::Attribute& formal = other->attributes().at(name);
    if (!NormalizeAttribute(attribute, formal.type, state_.decoder, place, state_.log))
      return false;
    if (const std::optional<int> input = InputNamed(name)) {
      MoveAttributeToInput(attribute, *input, place);
      return false;
    }
    if (!MakesNoDifference(attribute, formal)) return true;
    state_.log.Warn(
        "attribute-of-other-opset", place,
        absl::StrCat("it belongs to opset ", other->since_version(), ", not to this one"),
        "Its value makes no difference, so it is dropped");
    return false;
  }

  // True for a BatchNormalization of images whose parameters are vectors over the channels. MXNet
  // and CNTK write those with spatial=0.
  bool HasChannelParameters() const {
    const ValueInfo* x = Input(0);
    const ValueInfo* scale = Input(1);
    if (schema_.Name() != "BatchNormalization" || !x || !scale || scale->rank() != 1) return false;
    if (!x->has_rank) return true;
    return x->rank() > 2 && !SurelyDiffer(x->dim(1), scale->dim(0)) &&
           ElementCount(Dims(x->shape).subspan(2)) != 1;
  }

  bool MakesNoDifference(const AttributeProto& attribute,
                         const onnx::OpSchema::Attribute& formal) const {
    const std::string& name = attribute.name();
    if (name == "consumed_inputs" || name == "output_sequence") return true;
    if (name == "is_test") return attribute.i() != 0;
    // Without an axis, the old broadcasting is a special case of NumPy's.
    if (name == "broadcast") return true;
    const AttributeProto& standard = formal.default_value;
    if (!standard.has_type()) {
      const auto is_one = [](int64_t value) { return value == 1; };
      return name == "dilations" && std::ranges::all_of(attribute.ints(), is_one);
    }
    // Resize's defaults of opset 11 are not what opset 10 does.
    return schema_.Name() != "Resize" && schema_.Name() != "RoiAlign" &&
           attribute.i() == standard.i() && attribute.f() == standard.f() &&
           attribute.s() == standard.s() && attribute.ints().empty() && attribute.floats().empty();
  }

  std::optional<int> InputNamed(std::string_view attribute) const {
    if (schema_.Name() == "Pad" && attribute == "value") attribute = "constant_value";
    for (int i = 1; i < std::ssize(schema_.inputs()); ++i) {
      if (absl::EqualsIgnoreCase(schema_.inputs()[i].GetName(), attribute)) return i;
    }
    return std::nullopt;
  }

  void MoveAttributeToInput(AttributeProto& attribute, int input, const Place& place) {
    const std::optional<Attribute> value =
        DecodeAttribute(attribute, state_.decoder, place, state_.log);
    Tensor tensor = value ? AttributeAsTensor(*value).value_or(Tensor()) : Tensor();
    if (!tensor) return;
    if (schema_.Name() == "TopK") tensor = tensor.View(Shape{1});
    const std::string message =
        absl::StrCat("in this opset it is input ", input, ", not an attribute");
    if (input < node_.input_size() && !node_.input(input).empty()) {
      const Tensor* given = FixedInput(input);
      if (given != nullptr && Identical(*given, tensor)) {
        state_.log.Warn("attribute-became-input", place, message, "That input has the same value");
      } else {
        state_.log.Error("attribute-ambiguous", place, message + ", and that input is given too");
      }
      return;
    }
    state_.log.Warn("attribute-became-input", place, message, "It is passed as that input");
    onnx::NodeProto& constant = AddNode(state_, "Constant", attribute.name(), added_);
    AttributeProto& content = *constant.add_attribute();
    content.set_name("value");
    content.set_type(AttributeProto::TENSOR);
    EncodeTensor(tensor, *content.mutable_t());
    std::string name = constant.output(0);
    const ValueInfo* data = Input(0);
    if (data != nullptr && !IsInvalid(*data) && data->dtype != tensor.dtype() &&
        InputParameter(schema_, input).constraint == InputParameter(schema_, 0).constraint) {
      name = AddCast(state_, name, data->dtype, added_).output(0);
    }
    while (node_.input_size() <= input) node_.add_input();
    node_.set_input(input, name);
  }

  bool MoveLastInputToAttribute() {
    const int index = node_.input_size() - 1;
    if (node_.input(index).empty()) return true;
    const onnx::OpSchema& newest = *NewestSchema(schema_);
    const Tensor* input = FixedInput(index);
    if (index >= std::ssize(newest.inputs()) || input == nullptr) return false;
    std::string name = absl::AsciiStrToLower(newest.inputs()[index].GetName());
    if (name == "constant_value") name = "value";
    const auto formal = schema_.attributes().find(name);
    const auto has_name = [&](const AttributeProto& other) { return other.name() == name; };
    if (formal == schema_.attributes().end() || std::ranges::any_of(node_.attribute(), has_name)) {
      return false;
    }
    AttributeProto attribute;
    attribute.set_name(name);
    attribute.set_type(AttributeProto::TENSOR);
    EncodeTensor(*input, *attribute.mutable_t());
    FindingLog unreported;
    if (!NormalizeAttribute(attribute, formal->second.type, state_.decoder, place_, unreported)) {
      return false;
    }
    state_.log.Warn(
        "input-was-attribute", place_,
        absl::StrCat("in this opset ", Quoted(name), " is an attribute, not input ", index),
        "That input is a constant, so it is read as the attribute");
    *node_.add_attribute() = std::move(attribute);
    return true;
  }

  void UpcastIndices(int index) {
    const ValueInfo* input = Input(index);
    if (input == nullptr || input->dtype != DType::kInt32 || !input->is_tensor() ||
        AllowedTypes(schema_, index, *input) != DTypeSet{DType::kInt64} || !CanAddCast(scope_)) {
      return;
    }
    state_.log.Warn("input-int32-for-int64", place_,
                    absl::StrCat("input ", index, " (", InputParameter(schema_, index).name,
                                 ") must be int64, but ", Quoted(node_.input(index)), " is int32"),
                    "It is cast to int64");
    node_.set_input(index, AddCast(state_, node_.input(index), DType::kInt64, added_).output(0));
  }

  // Float16 converters also convert the operands that every opset defines as float32. NumPy's
  // default type makes scales float64.
  void CastToFloat32(int index) {
    const ValueInfo* input = Input(index);
    if (input == nullptr || !input->is_tensor()) return;
    const std::string_view name = InputParameter(schema_, index).name;
    if (!IsHalf(input->dtype) && !(input->dtype == DType::kFloat64 && name == "scales")) return;
    const auto needs_float32 = [&](const onnx::OpSchema& schema) {
      const auto& formals = schema.inputs();
      const auto formal =
          std::ranges::find(formals, name, &onnx::OpSchema::FormalParameter::GetName);
      return formal != formals.end() &&
             AllowedTypes(schema, formal - formals.begin(), *input) == DTypeSet{DType::kFloat32};
    };
    if (!needs_float32(schema_) || !needs_float32(*NewestSchema(schema_)) ||
        !scope_.opsets().contains("") || scope_.opsets().at("") < 6) {
      return;
    }
    state_.log.Warn("input-float-width", place_,
                    absl::StrCat("input ", index, " (", name, ") must be float32, but ",
                                 Quoted(node_.input(index)), " is ", input->dtype),
                    "It is cast");
    node_.set_input(index, AddCast(state_, node_.input(index), DType::kFloat32, added_).output(0));
  }

  ImportState& state_;
  Scope& scope_;
  const onnx::OpSchema& schema_;
  onnx::NodeProto& node_;
  const Place& place_;
  NodeList& added_;
};

}  // namespace

void RepairNode(ImportState& state, Scope& scope, const onnx::OpSchema& schema,
                onnx::NodeProto& node, const Place& place, NodeList& added) {
  NodeRepair(state, scope, schema, node, place, added).Run();
  RepairFloat64Operands(state, scope, schema, node, place, added);
}

bool CanAddCast(const Scope& scope) {
  const auto opset = scope.opsets().find("");
  return opset != scope.opsets().end() && opset->second >= 6;
}

onnx::NodeProto& AddCast(ImportState& state, const std::string& input, DType type,
                         NodeList& added) {
  onnx::NodeProto& cast = AddNode(state, "Cast", "cast", added);
  cast.add_input(input);
  AttributeProto& to = *cast.add_attribute();
  to.set_name("to");
  to.set_type(AttributeProto::INT);
  to.set_i(static_cast<int>(type));
  return cast;
}

}  // namespace onnxd
