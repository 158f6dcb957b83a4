// The quantized operators of com.microsoft that are defined through a float32 operator.
#include "engine/graph/operator_registry.h"
#include "engine/ops/image/channels_last_body.h"
#include "engine/ops/quantized/between_quantizers.h"

namespace onnxd {
namespace {

using Parts = BetweenQuantizers::Parts;
using Operand = BetweenQuantizers::Operand;

// A value that is followed by its scale and its zero point.
Operand Triple(int value) { return {value, value + 1, value + 2}; }

Parts Unary(std::string_view type, int version, Attributes attributes = {}) {
  return {type, kOnnxDomain, version, std::move(attributes), {Triple(0)}, {0, 3, 4}};
}

// Checks that a required input is present when it follows optional ones.
void Require(NodeReader& node, int input) {
  if (!node.has_input(input)) node.Refuse(Invalid("input %d is required, but is missing", input));
}

Parts Binary(NodeReader& node, std::string_view type) {
  Require(node, 3);
  return {type, kOnnxDomain, 14, {}, {Triple(0), Triple(3)}, {0, 6, 7}};
}

// Forwards those of the named attributes that the node has.
template <auto kRead>
void Forward(NodeReader& node, std::initializer_list<std::string_view> names, Attributes& to) {
  for (const std::string_view name : names) {
    if (node.Has(name)) to.emplace_back(name, kRead(node, name));
  }
}
constexpr auto kInt = [](NodeReader& node, std::string_view name) { return node.Int(name); };
constexpr auto kInts = [](NodeReader& node, std::string_view name) { return node.Ints(name); };
constexpr auto kFloat = [](NodeReader& node, std::string_view name) { return node.Float(name); };

// The same pool in the channels-first layout, between two transposes.
OperatorOr ChannelsLastPool(NodeReader& node, std::string_view name) {
  const bool global = name == "QLinearGlobalAveragePool";
  const std::string attributes =
      global
          ? ""
          : absl::StrFormat("<%s, %s, %s>", ForwardAttributes(node, "string", {"auto_pad"}),
                            ForwardAttributes(node, "int", {"ceil_mode", "count_include_pad"}),
                            ForwardAttributes(node, "ints", {"kernel_shape", "pads", "strides"}));
  return FinishChannelsLast(
      node, FunctionBody("(X, x_scale, x_zero_point, y_scale, y_zero_point) => (Y)"),
      global ? node.input(0).rank() : std::ssize(node.Ints("kernel_shape")) + 2,
      absl::StrFormat("y = com.microsoft.%s %s (x, x_scale, x_zero_point, y_scale, y_zero_point)",
                      name, attributes));
}

Parts AveragePool(NodeReader& node) {
  Attributes attributes = {{"auto_pad", node.String("auto_pad", "NOTSET")}};
  Forward<kInt>(node, {"ceil_mode", "count_include_pad"}, attributes);
  Forward<kInts>(node, {"kernel_shape", "pads", "strides"}, attributes);
  return Unary("AveragePool", 19, std::move(attributes));
}

Parts ReduceMean(NodeReader& node) {
  return Unary("ReduceMean", 13,
               {{"axes", node.Ints("axes")}, {"keepdims", node.Int("keepdims", 1)}});
}

Parts Concat(NodeReader& node) {
  Parts parts = {"Concat", kOnnxDomain, 13, {{"axis", node.Int("axis")}}, {}, {2, 0, 1}};
  for (int i = 2; i < node.num_inputs(); i += 3) {
    Require(node, i);
    parts.operands.push_back(Triple(i));
  }
  return parts;
}

Parts Attention(NodeReader& node) {
  const Operand weights = {.value = 1, .scale = 4, .zero = 7, .per_column = true};
  Parts parts = {"Attention", kMicrosoftDomain, 1, {}, {{0, 3, 6}, weights, {2}, {5}, {8}}, {0}};
  Forward<kInt>(node, {"num_heads", "unidirectional", "do_rotary", "past_present_share_buffer"},
                parts.attributes);
  Forward<kFloat>(node, {"scale", "mask_filter_value"}, parts.attributes);
  return parts;
}

Parts EmbedLayerNormalization(NodeReader& node) {
  Parts parts = {"EmbedLayerNormalization", kMicrosoftDomain, 1, {}, {{0}, {1}}, {0}};
  for (int i = 2; i < 7; ++i) {
    if (i != 4) Require(node, i);
    parts.operands.push_back({i, i + 6, i + 11});
  }
  parts.operands.push_back({7});
  Forward<kFloat>(node, {"epsilon"}, parts.attributes);
  return parts;
}

}  // namespace

void RegisterQlinearOps(OperatorRegistry& ops) {
  const auto add = [&](std::string_view name, int min_inputs, int max_inputs,
                       Parts (*read)(NodeReader&), int max_outputs = 1) {
    ops.Add({.name = name,
             .domain = kMicrosoftDomain,
             .versions = {1},
             .min_inputs = min_inputs,
             .max_inputs = max_inputs,
             .max_outputs = max_outputs,
             .make = [name, read](NodeReader& node) -> OperatorOr {
               if (name.ends_with("Pool") && node.Bool("channels_last", false)) {
                 return ChannelsLastPool(node, name);
               }
               Parts parts = read(node);
               if (!node.faults().empty()) return nullptr;
               return BetweenQuantizers::Make(std::move(parts), node);
             },
             .note = "Computed in float32, on the dequantized operands."});
  };
  add("QLinearAdd", 2, 8, [](NodeReader& node) { return Binary(node, "Add"); });
  add("QLinearMul", 2, 8, [](NodeReader& node) { return Binary(node, "Mul"); });
  add("QLinearSigmoid", 2, 5, [](NodeReader&) { return Unary("Sigmoid", 13); });
  add("QLinearLeakyRelu", 2, 5, [](NodeReader& node) {
    return Unary("LeakyRelu", 16, {{"alpha", node.Float("alpha", 0.01f)}});
  });
  add("QLinearSoftmax", 2, 5, [](NodeReader& node) {
    return Unary("Softmax", node.Int("opset") < 13 ? 11 : 13, {{"axis", node.Int("axis", -1)}});
  });
  add("QLinearGlobalAveragePool", 5, 5, [](NodeReader&) { return Unary("GlobalAveragePool", 1); });
  add("QLinearAveragePool", 2, 5, AveragePool);
  add("QLinearReduceMean", 2, 5, ReduceMean);
  add("QLinearConcat", 5, 1 << 20, Concat);
  add("QLinearWhere", 9, 9, [](NodeReader& node) {
    const DType condition = node.input(0).dtype;
    if (condition != DType::kBool && condition != DType::kUndefined) {
      node.Refuse(Invalid("the condition must be bool, but is %v", condition));
    }
    return Parts{"Where", kOnnxDomain, 16, {}, {{0}, Triple(1), Triple(4)}, {1, 7, 8}};
  });
  add("QAttention", 5, 9, Attention, 2);
  add("QEmbedLayerNormalization", 1, 18, EmbedLayerNormalization, 2);
}

}  // namespace onnxd
