// RNN, GRU, LSTM and DynamicQuantizeLSTM.
#include <array>

#include "absl/strings/match.h"
#include "engine/base/text.h"
#include "engine/graph/operator_registry.h"
#include "engine/ops/recurrent/layer.h"

namespace onnxd {
namespace {

using simd::Activation;
using simd::GateFunction;
using Kind = RecurrentLayer::Kind;

struct NamedFunction {
  std::string_view name;
  // How many parameters (alpha, beta) the function takes. `function` holds their defaults.
  int parameters;
  GateFunction function;
};

constexpr GateFunction Other(GateFunction::Kind kind, float alpha = 0, float beta = 0) {
  return {kind, {.alpha = alpha, .beta = beta}};
}

constexpr auto kFunctions = std::to_array<NamedFunction>({
    {"Sigmoid", 0, {.activation = Activation::Sigmoid()}},
    {"Tanh", 0, {.activation = Activation::Tanh()}},
    {"Relu", 0, {.activation = Activation::Relu()}},
    {"LeakyRelu", 1, {.activation = Activation::LeakyRelu(0.01f)}},
    {"HardSigmoid", 2, {.activation = Activation::HardSigmoid(0.2f, 0.5f)}},
    {"Affine", 2, Other(GateFunction::Kind::kAffine, 1, 0)},
    {"ThresholdedRelu", 1, Other(GateFunction::Kind::kThresholdedRelu, 1)},
    {"ScaledTanh", 2, Other(GateFunction::Kind::kScaledTanh, 1, 1)},
    {"Elu", 1, Other(GateFunction::Kind::kElu, 1)},
    {"Softsign", 0, Other(GateFunction::Kind::kSoftsign)},
    {"Softplus", 0, Other(GateFunction::Kind::kSoftplus)},
});

// The alphas and betas go, in order, to the functions that take one.
absl::StatusOr<std::vector<GateFunction>> ReadFunctions(NodeReader& node, Kind kind,
                                                        size_t directions) {
  std::vector<std::string> defaults = {"Sigmoid", "Tanh", "Tanh"};
  defaults.resize(kind == Kind::kLstm ? 3 : 2);
  if (kind == Kind::kRnn) defaults = {"Tanh"};
  const size_t count = defaults.size() * directions;

  std::vector<std::string> names = node.Strings("activations");
  const std::vector<float> alphas = node.Floats("activation_alpha");
  const std::vector<float> betas = node.Floats("activation_beta");
  if (names.empty()) {
    for (size_t i = 0; i < count; ++i) names.push_back(defaults[i % defaults.size()]);
  }
  // RNN's default attribute lists two activations, whatever the direction.
  if (names.size() != count && !(kind == Kind::kRnn && names.size() == 2)) {
    return Invalid("activations must name %s, but names %d", Counted(count, "function"),
                   names.size());
  }
  std::vector<GateFunction> functions;
  auto alpha = alphas.begin();
  auto beta = betas.begin();
  for (const std::string& name : std::span(names).first(count)) {
    const auto* found = std::ranges::find_if(kFunctions, [&](const NamedFunction& known) {
      return absl::EqualsIgnoreCase(known.name, name);
    });
    if (found == kFunctions.end()) {
      return Invalid("activations names %s, which ONNX does not define for a gate", Quoted(name));
    }
    Activation& activation = functions.emplace_back(found->function).activation;
    if (found->parameters > 0 && alpha != alphas.end()) activation.alpha = *alpha++;
    if (found->parameters > 1 && beta != betas.end()) activation.beta = *beta++;
  }
  return functions;
}

OperatorOr MakeLayer(NodeReader& node, Kind kind, bool quantized) {
  RecurrentLayer::Options options = {
      .kind = kind,
      .hidden_size = node.Int("hidden_size", kUnknown),
      .linear_before_reset = kind == Kind::kGru && node.Bool("linear_before_reset", false),
      .quantized = quantized};
  if (node.Has("hidden_size") && options.hidden_size < 1) {
    node.Refuse(Invalid("hidden_size must be positive, but is %d", options.hidden_size));
  }
  const int64_t layout = node.Int("layout", 0);
  if (layout != 0 && layout != 1) node.Refuse(Invalid("layout must be 0 or 1, but is %d", layout));
  options.batch_first = layout == 1;
  node.Ignore("output_sequence");  // Whether Y is wanted, which the node's outputs also say.

  simd::RecurrentCell cell;
  cell.clip = node.Float("clip", Activation::kInfinity);
  cell.couples_input_and_forget = node.Bool("input_forget", false);
  if (!(cell.clip > 0)) node.Refuse(Invalid("clip must be positive, but is %g", cell.clip));

  // The default of GRU's first version is misspelt in its schema.
  const bool misspelt = node.version() == 1 && node.String("direction", "") == "foward";
  const auto reversed =
      misspelt ? std::vector{false}
               : node.Choice<std::vector<bool>>(
                     "direction",
                     {{"forward", {false}}, {"reverse", {true}}, {"bidirectional", {false, true}}});
  ASSIGN_OR_RETURN(const auto functions, ReadFunctions(node, kind, reversed.size()));
  const size_t each = functions.size() / reversed.size();
  for (size_t d = 0; d < reversed.size(); ++d) {
    std::copy_n(&functions[d * each], each, cell.functions.begin());
    options.directions.push_back({reversed[d], cell});
  }
  for (int i = RecurrentLayer::kWScale; quantized && i <= RecurrentLayer::kRZero; ++i) {
    if (!node.has_input(i)) return Invalid("input %d is required, but is missing", i);
  }
  return std::make_shared<RecurrentLayer>(std::move(options));
}

}  // namespace

void RegisterRnnOps(OperatorRegistry& ops) {
  const auto add = [&](std::string_view name, std::vector<int> versions, Kind kind) {
    ops.Add({.name = name,
             .versions = std::move(versions),
             .types = {DType::kFloat32},
             .make = [kind](NodeReader& node) { return MakeLayer(node, kind, false); }});
  };
  add("RNN", {1, 7, 14, 22}, Kind::kRnn);
  add("GRU", {1, 3, 7, 14, 22}, Kind::kGru);
  add("LSTM", {1, 7, 14, 22}, Kind::kLstm);
  ops.Add({.name = "DynamicQuantizeLSTM",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {DType::kFloat32},
           .min_inputs = 3,
           .max_inputs = 12,
           .max_outputs = 3,
           .make = [](NodeReader& node) { return MakeLayer(node, Kind::kLstm, true); }});
}

}  // namespace onnxd
