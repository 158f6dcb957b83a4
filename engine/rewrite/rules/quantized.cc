#include "engine/rewrite/rules/passes.h"

#include <array>
#include <cmath>

#include "engine/graph/evaluate.h"
#include "engine/ops/elementwise/elementwise.h"
#include "engine/ops/matmul/matmul.h"
#include "engine/ops/quantized/between_quantizers.h"
#include "engine/ops/quantized/int8_convolution.h"
#include "engine/ops/quantized/int8_matmul.h"
#include "engine/ops/quantized/linear_quantizer.h"
#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"
#include "engine/rewrite/rules/epilogue.h"

namespace onnxd {
namespace {

// Larger weights are left to the runtime, which bounds what folding may add.
constexpr int64_t kMaxDequantizedElements = int64_t{1} << 26;

// A QuantizeLinear or DequantizeLinear node between float32 and int8 or uint8.
struct Quantizer {
  static std::optional<Quantizer> Of(const GraphEditor& graph, const Node* node, bool quantizes) {
    const auto* op = node == nullptr ? nullptr : node->As<LinearQuantizer>();
    if (op == nullptr || op->options().quantizes != quantizes) return std::nullopt;
    const ValueId real = quantizes ? node->inputs[0] : node->outputs[0];
    const ValueId quantized = quantizes ? node->outputs[0] : node->inputs[0];
    const ValueInfo& scale = graph.info(node->inputs[1]);
    const DType precision = op->options().precision;
    if (graph.info(real).dtype != DType::kFloat32 || scale.dtype != DType::kFloat32 ||
        !kInt8Types.contains(graph.info(quantized).dtype) || !graph.info(quantized).has_rank ||
        op->options().block_size != 0 || !scale.is_static() ||
        (precision != DType::kUndefined && precision != DType::kFloat32)) {
      return std::nullopt;
    }
    const int64_t axis = op->options().axis;
    return Quantizer{quantized, node->inputs[1], InputOf(*node, 2),
                     scale.size() == 1 ? kPerTensor
                     : axis < 0        ? axis + graph.info(quantized).rank()
                                       : axis};
  }

  static std::optional<Quantizer> PerTensor(const GraphEditor& graph, const Node* node,
                                            bool quantizes) {
    const std::optional<Quantizer> found = Of(graph, node, quantizes);
    return found && found->axis == kPerTensor ? found : std::nullopt;
  }

  // The per-tensor DequantizeLinear that computes `value`.
  static std::optional<Quantizer> ProducerOf(const GraphEditor& graph, ValueId value) {
    return PerTensor(graph, graph.Producer(value), false);
  }

  // Whether the scale is a positive constant of ordinary size. Dequantizing then keeps the order of
  // values, and quantizing again gives the same integers.
  bool IsRegular(const GraphEditor& graph) const {
    const double step = graph.Scalar(scale).value_or(0);
    return step > 1e-30 && step < 1e30;
  }

  bool SameAs(const GraphEditor& graph, const Quantizer& other) const {
    const auto zero_of = [&](const Quantizer& q) {
      return q.zero == kNoValue ? std::optional(0.0) : graph.Scalar(q.zero);
    };
    return IsRegular(graph) && graph.info(quantized).dtype == graph.info(other.quantized).dtype &&
           graph.Scalar(scale) == graph.Scalar(other.scale) && zero_of(*this) &&
           zero_of(*this) == zero_of(other);
  }

  static constexpr int64_t kPerTensor = -1;

  ValueId quantized;
  ValueId scale;
  ValueId zero;
  int64_t axis = kPerTensor;
};

// The content of a constant, or of a DequantizeLinear of constants; null otherwise.
Tensor DequantizedConstant(const GraphEditor& graph, ValueId value) {
  if (const Tensor* constant = graph.constant(value)) return *constant;
  const Node* node = graph.Producer(value);
  if (node == nullptr || !node->As<LinearQuantizer>()) return {};
  std::vector<Tensor> inputs;
  for (const ValueId input : node->inputs) {
    if (input != kNoValue && graph.constant(input) == nullptr) return {};
    inputs.push_back(input == kNoValue ? Tensor() : *graph.constant(input));
  }
  if (inputs[0].size() > kMaxDequantizedElements) return {};
  return Evaluate(*node->op, inputs).value_or(Tensor());
}

// An editable int8 matmul or convolution node, with its inputs indexed by role.
class Int8Node {
 public:
  explicit Int8Node(OperatorPtr op) : op_(std::move(op)) { inputs_.fill(kNoValue); }

  // The node that computes `value`, if that has a single reader.
  static std::optional<Int8Node> ProducerOf(const GraphEditor& graph, ValueId value) {
    const Node* node = graph.Producer(value);
    const auto* op = node == nullptr ? nullptr : node->As<Int8Operator>();
    if (op == nullptr || graph.UseCount(value) != 1 || graph.info(value).rank() == 0) {
      return std::nullopt;
    }
    Int8Node int8(node->op);
    for (int i = 0; i < kRoleCount; ++i) {
      int8.inputs_[i] = InputOf(*node, op->form()[static_cast<Role>(i)]);
    }
    int8.form.alpha = op->form().alpha;
    int8.form.activation = op->form().activation;
    return int8;
  }

  ValueId& operator[](Role role) { return inputs_[static_cast<int>(role)]; }
  bool has(Role role) const { return inputs_[static_cast<int>(role)] != kNoValue; }

  void SetOperand(Role role, const Quantizer& quantizer) {
    std::ranges::copy(std::array{quantizer.quantized, quantizer.scale, quantizer.zero},
                      &(*this)[role]);
  }

  // The zero point also gives the output's type, so a zero is added if the node has none.
  void SetOutput(Role scale, const Quantizer& quantizer, const GraphEditor& graph,
                 GraphPatch& patch) {
    const ValueId zero =
        quantizer.zero != kNoValue
            ? quantizer.zero
            : patch.Constant(Tensor::Zeros(graph.info(quantizer.quantized).dtype, {}));
    std::ranges::copy(std::array{quantizer.scale, zero}, &(*this)[scale]);
  }

  // `value` as a vector, if it is a constant that broadcasts against `result` as one value for each
  // column or one for all.
  ValueId PerColumn(const GraphEditor& graph, ValueId value, const ValueInfo& result,
                    GraphPatch& patch) {
    const Tensor values = DequantizedConstant(graph, value);
    if (!values || values.dtype() != DType::kFloat32 || values.rank() > result.rank())
      return kNoValue;
    const int axis = ColumnAxis(graph, result.rank());
    const bool fits = axis < 0 && values.rank() >= -axis && values.dim(axis) == values.size() &&
                      values.size() == result.dim(axis);
    return fits || values.size() == 1 ? patch.Constant(values.View(Shape{values.size()}))
                                      : kNoValue;
  }

  ValueId AddTo(GraphPatch& patch) const {
    return patch.Add(convolution() != nullptr ? "Int8Conv" : "Int8MatMul",
                     dynamic_cast<const Int8Operator&>(*op_).WithForm(form),
                     {inputs_.begin(), inputs_.end()});
  }

  MatMulForm form;

 private:
  const Int8Convolution* convolution() const {
    return dynamic_cast<const Int8Convolution*>(op_.get());
  }

  // Counted from the back; 0 if B is a vector.
  int ColumnAxis(const GraphEditor& graph, int rank) {
    if (convolution() != nullptr) return convolution()->channels_last() ? -1 : 1 - rank;
    return graph.info((*this)[Role::kB]).rank() > 1 ? -1 : 0;
  }

  OperatorPtr op_;
  std::array<ValueId, kRoleCount> inputs_;
};

// Expands QLinearAdd and the like into their QDQ form, which the other rules and passes match.
ValueId Expand(const Match& match, GraphPatch& patch) {
  const Node& root = match.root();
  const auto* op = root.As<BetweenQuantizers>();
  if (op == nullptr) return kNoValue;
  const BetweenQuantizers::Parts& parts = op->parts();
  const auto convert = [&](ValueId value, const BetweenQuantizers::Operand& operand,
                           const LinearQuantizer::Options& options) {
    if (value == kNoValue || operand.scale == BetweenQuantizers::kNone) return value;
    if (InputOf(root, operand.scale) == kNoValue) return kNoValue;
    return patch.Add<LinearQuantizer>(
        options.quantizes ? "QuantizeLinear" : "DequantizeLinear",
        {value, root.inputs[operand.scale], InputOf(root, operand.zero)}, options);
  };
  Node inner = {.op_type = std::string(parts.type),
                .domain = std::string(parts.domain),
                .version = parts.version,
                .op = op->inner(),
                .attributes = parts.attributes};
  for (const BetweenQuantizers::Operand& operand : parts.operands) {
    const ValueId value = InputOf(root, operand.value);
    inner.inputs.push_back(convert(value, operand, {}));
    if (value != kNoValue && inner.inputs.back() == kNoValue) return kNoValue;
  }
  const ValueIds outputs = patch.AddNode(std::move(inner), std::ssize(root.outputs));
  for (size_t i = 1; i < outputs.size(); ++i) patch.Replace(root.outputs[i], outputs[i]);
  return convert(outputs[0], parts.result,
                 {.quantizes = true, .output_type = match.graph().info(root.outputs[0]).dtype});
}

// Conv, MatMul or Gemm of a dequantized value and dequantized weights.
ValueId FuseQdq(const Match& match, GraphPatch& patch) {
  const GraphEditor& graph = match.graph();
  const Node& root = match.root();
  const auto* convolution = root.As<Convolution>();
  const auto* matmul = root.As<MatMulOperator>();
  if ((convolution == nullptr && matmul == nullptr) || InputOf(root, 3) != kNoValue)
    return kNoValue;
  const auto a = Quantizer::ProducerOf(graph, root.inputs[0]);
  const auto b = Quantizer::Of(graph, graph.Producer(root.inputs[1]), false);
  if (!a || !b || graph.constant(b->quantized) == nullptr) return kNoValue;

  const ValueInfo& weights = graph.info(b->quantized);
  const ValueInfo& result = graph.info(root.outputs[0]);
  const int column_axis = convolution != nullptr || matmul->options().transpose_b ? 0 : 1;
  if (weights.rank() < 2 || (b->axis != Quantizer::kPerTensor && b->axis != column_axis)) {
    return kNoValue;
  }
  // With K above 33,000 the int32 sums could overflow, which the float32 operator's do not.
  if (weights.size() == 0 || weights.size() / weights.dim(column_axis) > 33'000) return kNoValue;

  OperatorPtr op;
  MatMulForm form;
  if (convolution != nullptr) {
    if (convolution->options().transposed) return kNoValue;
    op = std::make_shared<Int8Convolution>(form, convolution->options());
    form.activation = convolution->options().activation;
  } else {
    const MatMulOperator::Options& options = matmul->options();
    if (options.transpose_a || options.beta != 1 || weights.rank() != 2) return kNoValue;
    op = std::make_shared<Int8MatMul>(form, false, options.transpose_b);
    form.alpha = options.alpha;
    form.activation = options.activation;
  }
  Int8Node int8(std::move(op));
  int8.form = form;
  int8.SetOperand(Role::kA, *a);
  int8.SetOperand(Role::kB, *b);
  if (const ValueId bias = InputOf(root, 2); bias != kNoValue) {
    int8[Role::kBias] = convolution != nullptr ? bias : int8.PerColumn(graph, bias, result, patch);
    if (!int8.has(Role::kBias)) return kNoValue;
  }
  return int8.AddTo(patch);
}

// Dynamic quantization writes Cast(sums) * (a_scale * b_scale).
Rewrite ScaleSums() {
  const Capture sums("sums", DType::kInt32);
  const Capture scale("scale", DType::kFloat32);
  return {.name = "int8-scale",
          .pattern = Op("Mul", Op("Cast", sums), scale),
          .replace = [=](const Match& match, GraphPatch& patch) {
            const GraphEditor& graph = match.graph();
            std::optional<Int8Node> int8 = Int8Node::ProducerOf(graph, match[sums]);
            if (!int8) return kNoValue;
            const auto fuse = [&](ValueId a_scale, ValueId b_scale) {
              if (graph.info(a_scale).size() != 1) return false;
              (*int8)[Role::kAScale] = a_scale;
              (*int8)[Role::kBScale] = int8->PerColumn(graph, b_scale, match.info(sums), patch);
              return int8->has(Role::kBScale);
            };
            const Node* both = graph.Producer(match[scale], "Mul");
            const ValueId one = patch.Constant(Tensor::Scalar(1.0f));
            const bool fused = (both != nullptr && (fuse(both->inputs[0], both->inputs[1]) ||
                                                    fuse(both->inputs[1], both->inputs[0]))) ||
                               fuse(match[scale], one) || fuse(one, match[scale]);
            return fused ? int8->AddTo(patch) : kNoValue;
          }};
}

// A constant with one value for each column. FuseResidual takes any other addend.
Rewrite FuseBias() {
  const Capture result("result");
  const Capture bias("bias");
  return {.name = "int8-bias",
          .pattern = Op("Add", result, bias),
          .replace = [=](const Match& match, GraphPatch& patch) {
            const GraphEditor& graph = match.graph();
            if (!FusableProducer(graph, match[result], IsAnyOf<Int8Operator>)) return kNoValue;
            std::optional<Int8Node> int8 = Int8Node::ProducerOf(graph, match[result]);
            if (!int8 || int8->has(Role::kAddend) || int8->has(Role::kBias)) return kNoValue;
            (*int8)[Role::kBias] = int8->PerColumn(graph, match[bias], match.info(result), patch);
            return int8->has(Role::kBias) ? int8->AddTo(patch) : kNoValue;
          }};
}

// Rules whose root is a QuantizeLinear with one scale.
class QuantizeRules {
 public:
  QuantizeRules(const Match& match, GraphPatch& patch, const Quantizer& output)
      : editor_(match.graph()), patch_(patch), output_(output) {}

  ValueId Apply(ValueId real) {
    if (!output_.IsRegular(editor_)) return kNoValue;
    if (const ValueId same = UnchangedSource(real); same != kNoValue) return same;
    const Node* producer = editor_.Producer(real);
    if (producer == nullptr || editor_.UseCount(real) != 1) return kNoValue;
    if (producer->As<Int8Operator>()) return Requantize(real);
    if (MovesValues(*producer)) return MoveQuantized(*producer);
    simd::Activation clamp;
    if (const auto activation = ActivationOf(*producer, editor_.graph())) {
      if (!activation->is_clamp() || editor_.UseCount(producer->inputs[0]) != 1) return kNoValue;
      clamp = *activation;
      producer = editor_.Producer(producer->inputs[0]);
    }
    if (producer == nullptr || !IsOp(*producer, "Add")) return kNoValue;
    const ValueId fused = FuseQuantizedAdd(producer->inputs[0], producer->inputs[1], clamp);
    return fused != kNoValue ? fused
                             : FuseQuantizedAdd(producer->inputs[1], producer->inputs[0], clamp);
  }

 private:
  // The quantized value that `real` is dequantized from, if the output would equal it.
  ValueId UnchangedSource(ValueId real) const {
    const auto source = Quantizer::ProducerOf(editor_, real);
    return source && source->SameAs(editor_, output_) ? source->quantized : kNoValue;
  }

  // Each element of the output is one of input 0, whatever their type.
  static bool MovesValues(const Node& node) {
    constexpr std::array kTypes = {"MaxPool", "Reshape", "Flatten",   "Transpose",
                                   "Squeeze", "Slice",   "Unsqueeze", "Gather"};
    return node.outputs.size() == 1 &&
           std::ranges::any_of(kTypes, [&](const char* type) { return IsOp(node, type); });
  }

  ValueId MoveQuantized(Node node) {
    node.inputs[0] = UnchangedSource(node.inputs[0]);
    return node.inputs[0] == kNoValue ? kNoValue : patch_.AddNode(std::move(node))[0];
  }

  ValueId Requantize(ValueId real) {
    std::optional<Int8Node> int8 = Int8Node::ProducerOf(editor_, real);
    if (!int8 || int8->has(Role::kAddend) || int8->form.activation.needs_sweep()) return kNoValue;
    int8->SetOutput(Role::kYScale, output_, editor_, patch_);
    return int8->AddTo(patch_);
  }

  ValueId FuseQuantizedAdd(ValueId result, ValueId other, const simd::Activation& clamp) {
    const auto rounded = Quantizer::ProducerOf(editor_, result);
    const auto addend = Quantizer::ProducerOf(editor_, other);
    if (!rounded || !addend || editor_.UseCount(result) != 1 ||
        !SurelySame(editor_.info(result), editor_.info(other))) {
      return kNoValue;
    }
    std::optional<Int8Node> int8 = Int8Node::ProducerOf(editor_, rounded->quantized);
    if (!int8 || int8->has(Role::kAddend) || !int8->form.activation.is_none() ||
        !rounded->SameAs(editor_,
                         {rounded->quantized, (*int8)[Role::kYScale], (*int8)[Role::kYZero]})) {
      return kNoValue;
    }
    int8->SetOperand(Role::kAddend, *addend);
    int8->SetOutput(Role::kSumScale, output_, editor_, patch_);
    int8->form.activation = clamp;
    return int8->AddTo(patch_);
  }

  const GraphEditor& editor_;
  GraphPatch& patch_;
  Quantizer output_;
};

ValueId FoldDequantize(const Match& match, GraphPatch& patch) {
  if (!match.root().As<LinearQuantizer>()) return kNoValue;
  const Tensor values = DequantizedConstant(match.graph(), match.root().outputs[0]);
  return values ? patch.Constant(values) : kNoValue;
}

}  // namespace

void FuseQuantized(Graph& graph, const OperatorRegistry& operators) {
  const auto is_quantized = [](const Node& node) {
    return node.As<LinearQuantizer>() || node.As<Int8Operator>() || node.As<BetweenQuantizers>();
  };
  if (std::ranges::none_of(graph.nodes, is_quantized)) return;
  const auto quantize = [](const Match& match, GraphPatch& patch) {
    const auto output = Quantizer::PerTensor(match.graph(), &match.root(), true);
    if (!output) return kNoValue;
    return QuantizeRules(match, patch, *output).Apply(match.root().inputs[0]);
  };
  ApplyRewrites(graph, operators,
                {{.name = "expand-qlinear", .pattern = Op(""), .replace = Expand},
                 {.name = "int8-from-qdq", .pattern = Op(""), .replace = FuseQdq},
                 {.name = "int8-quantize", .pattern = Op(""), .replace = quantize},
                 ScaleSums(),
                 FuseBias(),
                 FuseResidual(IsAnyOf<Int8Operator>),
                 FuseActivation(IsAnyOf<Int8Operator>)});
  ApplyRewrites(graph, operators,
                {{.name = "fold-dequantize", .pattern = Op(""), .replace = FoldDequantize}});
}

}  // namespace onnxd
