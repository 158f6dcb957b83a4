// The optimization passes, in the order in which Optimize runs them.
#pragma once

#include <span>
#include <string_view>

#include "engine/graph/graph.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {

// Common subexpression elimination: merges equal small constants, equal nodes on equal inputs, and
// shape arithmetic whose results are the same symbols. Shape nodes are redirected to the first
// value that has their shape, so that later values can be fused away.
//
// Nodes are compared by their attributes, which do not show what a rule has fused into an operator.
// So once rules have run, `only_types` must list the operators that are safe to compare.
void MergeCommonValues(Graph& graph, std::span<const std::string_view> only_types = {});

// Removes nodes that change nothing, and merges adjacent Transpose nodes.
void Simplify(Graph& graph, const OperatorRegistry& operators);

// Fuses the activations and normalizations that exporters decompose, and splits off the additions
// that ONNX Runtime's optimizer fuses into them. Later passes then see one form.
void RecognizeFunctions(Graph& graph, const OperatorRegistry& operators);

// Turns both quantized formats into int8 matmuls and convolutions with fused epilogues: QDQ
// (float32 operators between DequantizeLinear and QuantizeLinear), and integer operators followed
// by their scaling. Weights that stay with a float32 operator are dequantized, so that later passes
// see constants.
void FuseQuantized(Graph& graph, const OperatorRegistry& operators);

// Moves convolutions, and the nodes between them, to the channels-last layout. Transpose nodes
// remain only at the borders of such a region.
void MoveChannelsLast(Graph& graph, const OperatorRegistry& operators);

// Fuses padding, normalization, bias, residuals and activations into convolutions.
void FuseConvolutions(Graph& graph, const OperatorRegistry& operators);

// Fuses an attention's two matmuls, the nodes between them, and the Transpose nodes around them.
// Splits the projection off com.microsoft's Attention.
void FuseAttention(Graph& graph, const OperatorRegistry& operators);

// Fuses transposes, scales, normalization, bias, residuals and activations into matmuls.
void FuseMatMuls(Graph& graph, const OperatorRegistry& operators);

// Moves a Gather of the first or last token above the matmuls that work token by token.
void HoistGathers(Graph& graph, const OperatorRegistry& operators);

// Picks the convolutions that gain most from Winograd's algorithm, within a budget for the memory
// that their larger weights take. It first adds half the size of the graph's constants to `budget`.
void ChooseWinograd(Graph& graph, int64_t& budget);

}  // namespace onnxd
