#include "engine/runtime/token_matmuls.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "absl/strings/match.h"
#include "engine/graph/evaluate.h"
#include "engine/ops/matmul/matmul.h"
#include "engine/ops/matmul/matmul_n_bits.h"
#include "engine/ops/quantized/int8_matmul.h"
#include "engine/rewrite/graph_editor.h"

namespace onnxd {
namespace {

constexpr size_t kMaxInputs = 32;

// Indexed by ValueId: whether the value may differ between two runs.
std::vector<bool> VaryingValues(const Graph& graph) {
  std::vector<bool> varies(graph.values.size());
  for (const ValueId id : graph.inputs) varies[id] = true;
  const auto is_varying = [&](ValueId id) { return id != kNoValue && varies[id]; };
  for (const Node& node : graph.nodes) {
    if (node.op->folding() != Folding::kNever && std::ranges::none_of(node.inputs, is_varying)) {
      continue;
    }
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) varies[id] = !graph.values[id].constant;
    }
  }
  return varies;
}

// These operators treat all the leading axes of input 0 alike, so those axes can be merged.
bool IsMatMul(const Node& node) {
  return node.As<MatMulOperator>() != nullptr || node.As<Int8MatMul>() != nullptr ||
         IsOp(node, "com.microsoft.MatMulNBits") || IsOp(node, "com.microsoft.MatMulBnb4");
}

// Infers the node for a symbolic number of rows, and asks its operator whether it keeps them apart.
// That rules out a transposed A, stacked weights, a bias or a scale for each position, and dynamic
// quantization.
bool KeepsRowsApart(const Graph& graph, const TokenMatMul& matmul) {
  constexpr int64_t kRows = kUnknown - 1;
  const Node& node = *matmul.node;
  const ValueInfo& result = graph.values[node.outputs[0]];
  if (!result.has_rank || result.rank() < 2 || !IsKnown(result.dim(-1))) return false;
  const ValueInfo expected = WithRows(result, kRows);
  const int axis = result.rank() - 2;

  std::vector<ValueInfo> with_rows(node.inputs.size());
  NodeOperands operands;
  std::vector<int> axes;
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    const ValueInfo* info = node.inputs[i] == kNoValue ? nullptr : &graph.values[node.inputs[i]];
    if (matmul.HasRows(i)) {
      if (!info->is_tensor() || !info->has_rank || info->rank() != result.rank()) return false;
      with_rows[i] = i == 0 ? WithRows(*info, kRows) : ValueInfo::Of(info->dtype, expected.shape);
      // If K is dynamic, each request's own plan checks it against the weights.
      if (!IsKnown(with_rows[i].dim(-1))) with_rows[i].shape.back() = kUnknown;
      info = &with_rows[i];
    } else if (info != nullptr && !info->is_static()) {
      return false;
    }
    operands.inputs.push_back(info);
    axes.push_back(matmul.HasRows(i) ? axis : BatchContext::kNoBatchAxis);
  }
  ValueInfo inferred;
  operands.outputs.push_back(&inferred);
  return InferOutputs(*node.op, operands.inputs, operands.outputs).ok() &&
         inferred.shape == expected.shape &&
         node.op->BatchAxis(BatchContext(operands.info(), axes, kRows), 0) == axis;
}

// The one input besides A that may vary, by having the output's shape.
bool IsResidual(const Node& node, int input) {
  if (const auto* int8 = node.As<Int8MatMul>()) return input == int8->form()[Role::kAddend];
  if (IsOp(node, "com.microsoft.MatMulNBits")) return input == kMatMulNBitsResidual;
  return node.As<MatMulOperator>() != nullptr && input >= MatMulOperator::kBias;
}

std::vector<TokenMatMul> Find(const Graph& graph, const std::vector<bool>& varies) {
  std::vector<TokenMatMul> found;
  for (const Node& node : graph.nodes) {
    if (node.inputs.size() > kMaxInputs || node.outputs.size() != 1 ||
        node.outputs[0] == kNoValue || !IsMatMul(node)) {
      continue;
    }
    TokenMatMul matmul = {&node, 0};
    bool has_fixed_weights = true;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (node.inputs[i] == kNoValue || !varies[node.inputs[i]]) continue;
      matmul.row_inputs |= uint32_t{1} << i;
      has_fixed_weights = has_fixed_weights && (i == 0 || IsResidual(node, i));
    }
    if (has_fixed_weights && matmul.HasRows(0) && KeepsRowsApart(graph, matmul)) {
      found.push_back(matmul);
    }
  }
  return found;
}

// Operators that read all their weights in each run, unlike a lookup in a table of embeddings.
bool MultipliesByWeights(const Node& node) {
  constexpr std::array<std::string_view, 9> kNameParts = {
      "MatMul", "Gemm", "Einsum", "Conv", "LSTM", "GRU", "RNN", "Attention", "MoE"};
  return std::ranges::any_of(
      kNameParts, [&](std::string_view part) { return absl::StrContains(node.op_type, part); });
}

double WeightCount(const Graph& graph, const Node& node, const std::vector<bool>& varies) {
  double count = 0;
  for (const ValueId id : node.inputs) {
    if (id != kNoValue && !varies[id] && graph.values[id].is_static()) {
      count += static_cast<double>(graph.values[id].size());
    }
  }
  return count;
}

}  // namespace

int64_t TokenMatMul::Rows(const NodeInfo& operands) const {
  const Shape& result = operands.output(0).shape;
  const Dims leading = Dims(result).first(result.size() - 1);
  if (!std::ranges::equal(Dims(operands.input(0).shape).first(leading.size()), leading)) return 0;
  for (int i = 1; i < operands.num_inputs(); ++i) {
    if (HasRows(i) && operands.input(i).shape != result) return 0;
  }
  return ElementCount(leading);
}

std::vector<TokenMatMul> FindTokenMatMuls(const Graph& graph) {
  return Find(graph, VaryingValues(graph));
}

ValueInfo WithRows(const ValueInfo& info, int64_t rows) {
  Shape shape(info.rank() - 2, 1);
  shape.insert(shape.end(), {rows, info.dim(-1)});
  return ValueInfo::Of(info.dtype, shape);
}

bool IsWorthPacking(const Graph& graph) {
  Shape batch_sizes;
  bool has_length = false;
  for (const ValueId id : graph.inputs) {
    const ValueInfo& input = graph.values[id];
    if (!input.is_tensor()) return false;
    if (input.rank() == 0) continue;
    batch_sizes.push_back(input.dim(0));
    has_length = has_length || !IsKnown(Dims(input.shape).subspan(1));
  }
  if (!has_length) return false;

  const std::vector<bool> varies = VaryingValues(graph);
  const auto is_length = [&](int64_t size) {
    return !IsKnown(size) && std::ranges::count(batch_sizes, size) == 0;
  };
  double shared = 0;
  for (const TokenMatMul& matmul : Find(graph, varies)) {
    const Dims shape = graph.values[matmul.node->inputs[0]].shape;
    if (std::ranges::any_of(shape.first(shape.size() - 1), is_length)) {
      shared += WeightCount(graph, *matmul.node, varies);
    }
  }
  double all = 0;
  for (const Node& node : graph.nodes) {
    if (MultipliesByWeights(node)) all += WeightCount(graph, node, varies);
  }
  return shared > all / 2;
}

}  // namespace onnxd
