#include "engine/import/nodes/functions.h"

#include <onnx/defs/parser.h>
#include <onnx/defs/schema.h>

#include "absl/strings/str_cat.h"
#include "engine/base/setting_names.h"
#include "engine/base/text.h"
#include "engine/import/graph_import.h"
#include "engine/import/places.h"
#include "engine/import/tensors/type_protos.h"
#include "engine/ops/common/function_operator.h"

namespace onnxd {
namespace {

using Arguments = absl::flat_hash_map<std::string_view, const onnx::AttributeProto*>;

bool RefersToArguments(const NodeList& nodes) {
  return std::ranges::any_of(nodes, [](const onnx::NodeProto& node) {
    return std::ranges::any_of(node.attribute(), [](const onnx::AttributeProto& attribute) {
      return !attribute.ref_attr_name().empty() || RefersToArguments(attribute.g().node());
    });
  });
}

// Replaces attribute references with the call's attributes, and drops references to attributes that
// the call omits. `bytes_left` bounds the copies, which nested calls could grow exponentially.
void Substitute(NodeList& nodes, const Arguments& arguments, int64_t& bytes_left) {
  for (onnx::NodeProto& node : nodes) {
    auto& attributes = *node.mutable_attribute();
    for (int i = attributes.size() - 1; i >= 0; --i) {
      onnx::AttributeProto& attribute = attributes[i];
      if (attribute.ref_attr_name().empty()) {
        if (attribute.has_g())
          Substitute(*attribute.mutable_g()->mutable_node(), arguments, bytes_left);
        continue;
      }
      const auto argument = arguments.find(attribute.ref_attr_name());
      if (argument != arguments.end()) {
        bytes_left -= static_cast<int64_t>(argument->second->ByteSizeLong());
      }
      if (argument == arguments.end() || bytes_left < 0) {
        attributes.DeleteSubrange(i, 1);
        continue;
      }
      const std::string name = attribute.name();
      attribute = *argument->second;
      attribute.set_name(name);
    }
  }
}

struct Body {
  onnx::FunctionProto& proto;
  const Opsets& opsets;
  const Place& place;
  bool is_builtin;
  std::span<const FunctionOperator::Constants::value_type> constants;
};

ValueIds Expand(ImportState& state, Scope& caller, const FunctionCall& call, const Body& body,
                Arguments arguments) {
  const auto refuse = [&](std::string_view code, std::string_view message) {
    state.log.Error(code, call.place, message);
    return ValueIds();
  };
  if (state.function_depth >= state.limits.max_function_depth) {
    state.abandoned = true;
    return refuse("limit-function-depth",
                  absl::StrCat("calls of functions nest more deeply than ",
                               SettingName(Setting::kMaxFunctionDepth), ", which is ",
                               state.limits.max_function_depth));
  }
  if (std::ssize(call.inputs) > body.proto.input_size() ||
      call.node.output_size() > body.proto.output_size()) {
    return refuse(
        "node-arity",
        absl::StrFormat("the function has %s and %s, but the node gives it %d and asks for %d",
                        Counted(body.proto.input_size(), "input"),
                        Counted(body.proto.output_size(), "output"), call.inputs.size(),
                        call.node.output_size()));
  }
  for (const onnx::AttributeProto& attribute : call.node.attribute()) {
    arguments[attribute.name()] = &attribute;
  }

  // A body that depends on no attribute is read in place, so that its repairs reach the file.
  NodeList instance;
  NodeList* nodes = body.proto.mutable_node();
  state.expansion_bytes_left -= static_cast<int64_t>(body.proto.ByteSizeLong());
  if (state.expansion_bytes_left >= 0 && RefersToArguments(*nodes)) {
    instance = *nodes;
    nodes = &instance;
    Substitute(instance, arguments, state.expansion_bytes_left);
  }
  if (state.expansion_bytes_left < 0) {
    state.abandoned = true;
    return refuse("limit-nodes", absl::StrCat("the model's functions expand to more than ",
                                              SettingName(Setting::kMaxNodes), " allows"));
  }

  Scope scope(caller.draft(), body.opsets, nullptr);
  scope.in_function = true;
  scope.is_builtin = body.is_builtin;
  for (int i = 0; i < body.proto.input_size(); ++i) {
    scope.Define(body.proto.input(i), i < std::ssize(call.inputs) ? call.inputs[i] : kNoValue);
  }
  for (const auto& [name, tensor] : body.constants) {
    scope.Define(name, scope.graph().AddConstant(tensor));
  }
  ++state.function_depth;
  ImportNodes(state, scope, *nodes, body.place);
  --state.function_depth;
  if (state.abandoned) return {};

  ValueIds results;
  for (int i = 0; i < call.node.output_size(); ++i) {
    results.push_back(scope.Find(body.proto.output(i)).value_or(kNoValue));
    if (results.back() == kNoValue && !call.node.output(i).empty()) {
      return refuse("value-undefined", absl::StrCat("the function never computes its output ",
                                                    Quoted(body.proto.output(i))));
    }
  }
  return results;
}

bool BuildSchemaBody(const onnx::OpSchema& schema, int opset, const Scope& caller,
                     const FunctionCall& call, onnx::FunctionProto& body) {
  if (const onnx::FunctionProto* fixed = schema.GetFunction(opset)) {
    body = *fixed;
    return true;
  }
  if (!schema.HasContextDependentFunction()) return false;
  std::vector<onnx::TypeProto> types(call.inputs.size());
  for (size_t i = 0; i < types.size(); ++i) {
    if (call.inputs[i] != kNoValue) WriteType(caller.graph().values[call.inputs[i]], types[i]);
  }
  // libonnx throws for a call that it has no body for.
  try {
    return schema.BuildContextDependentFunction(
        onnx::FunctionBodyBuildContextImpl(call.node, types), body, opset);
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void IndexFunctions(ImportState& state, onnx::ModelProto& model, const Opsets& model_opsets) {
  for (int index = 0; index < model.functions_size(); ++index) {
    onnx::FunctionProto& proto = *model.mutable_functions(index);
    const Place place = FunctionPlace(proto, index);
    const auto [entry, is_new] = state.functions.try_emplace(
        {std::string(CanonicalDomain(proto.domain())), proto.name(), proto.overload()});
    if (!is_new) {
      if (entry->second.proto->SerializeAsString() == proto.SerializeAsString()) continue;
      state.log.Error("function-defined-twice", place,
                      "an earlier function has the same domain and name, and another body");
      // The later definition replaces the earlier one, so that one large function is not compared
      // repeatedly.
    }
    entry->second = {&proto, place, ReadOpsets(*proto.mutable_opset_import(), place, state.log)};
    InheritOpsets(model_opsets, entry->second.opsets);
  }
}

ValueIds ExpandLocalFunction(ImportState& state, Scope& caller, const FunctionCall& call,
                             LocalFunction& function) {
  if (function.being_expanded) {
    state.log.Error("function-recursive", call.place,
                    absl::StrCat(function.place.text, " calls itself, which ONNX does not allow"));
    return {};
  }
  Arguments defaults;
  for (const onnx::AttributeProto& attribute : function.proto->attribute_proto()) {
    defaults[attribute.name()] = &attribute;
  }
  // Only the outermost call is named, or places would grow with the nesting.
  const std::string_view text = call.place.text;
  const Place place = {
      absl::StrCat(
          text.substr(0, state.function_depth > 0 ? text.find(", function ") : text.size()), ", ",
          function.place.text),
      function.place.path};
  function.being_expanded = true;
  ValueIds results =
      Expand(state, caller, call, {*function.proto, function.opsets, place, false}, defaults);
  function.being_expanded = false;
  return results;
}

ValueIds ExpandFunctionOperator(ImportState& state, Scope& caller, const FunctionCall& call,
                                const FunctionOperator& function) {
  onnx::FunctionProto proto;
  if (const auto parsed = onnx::OnnxParser::Parse(proto, function.text()); !parsed.IsOK()) {
    state.log.Error("unsupported-feature", call.place,
                    absl::StrCat("onnxd's definition of it is invalid: ", parsed.ErrorMessage()));
    return {};
  }
  const Opsets imports = ReadOpsets(*proto.mutable_opset_import(), call.place, state.log);
  return Expand(state, caller, call, {proto, imports, call.place, true, function.constants()}, {});
}

std::optional<ValueIds> ExpandSchemaFunction(ImportState& state, Scope& caller,
                                             const FunctionCall& call,
                                             const onnx::OpSchema& schema) {
  // A body may need later operators than its own opset has, and is then listed under a later one.
  std::vector<int> opsets = schema.function_opset_versions();
  if (opsets.empty()) opsets = schema.context_dependent_function_opset_versions();
  onnx::FunctionProto proto;
  if (opsets.empty() || !BuildSchemaBody(schema, opsets.back(), caller, call, proto)) {
    return std::nullopt;
  }
  Arguments defaults;
  for (const auto& [name, attribute] : schema.attributes()) {
    if (attribute.default_value.has_type()) defaults[name] = &attribute.default_value;
  }
  Opsets imports = ReadOpsets(*proto.mutable_opset_import(), call.place, state.log);
  InheritOpsets(caller.opsets(), imports);
  return Expand(state, caller, call, {proto, imports, call.place, true}, defaults);
}

}  // namespace onnxd
