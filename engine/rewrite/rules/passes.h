// The rewrites of arithmetic, and so of transformers. They are listed in the order of their passes.
#pragma once

#include "engine/graph/graph.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {

// Removes nodes that change nothing, and joins neighbouring transpositions.
void Simplify(Graph& graph, const OperatorRegistry& operators);

// Makes single nodes of activations and normalizations that exporters spell out in steps, and takes
// apart the sums that ONNX Runtime's optimizer fuses into them. Later passes then see one form.
void RecognizeFunctions(Graph& graph, const OperatorRegistry& operators);

// Joins the two products of an attention, what lies between them, and the transpositions around.
void FuseAttention(Graph& graph, const OperatorRegistry& operators);

// Folds transpositions, scales, normalization, biases, residuals and activations into products.
void FuseProducts(Graph& graph, const OperatorRegistry& operators);

// Moves a Gather of the first or last token above the products that work token by token.
void HoistSelections(Graph& graph, const OperatorRegistry& operators);

}  // namespace onnxd
