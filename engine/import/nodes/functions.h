// Inlines function calls: model-local functions, and the function bodies that define some ONNX and
// onnxd operators.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/import/scope.h"

namespace onnx {
class OpSchema;
}

namespace onnxd {

class FunctionOperator;

// Fills state.functions.
void IndexFunctions(ImportState& state, onnx::ModelProto& model, const Opsets& model_opsets);

struct FunctionCall {
  const onnx::NodeProto& node;
  const Place& place;
  std::span<const ValueId> inputs;
};

// These return a value for each of the call's outputs, or an empty list after logging an error.
ValueIds ExpandLocalFunction(ImportState& state, Scope& caller, const FunctionCall& call,
                             LocalFunction& function);
ValueIds ExpandFunctionOperator(ImportState& state, Scope& caller, const FunctionCall& call,
                                const FunctionOperator& function);
// Returns nullopt if the schema has no body for this call.
std::optional<ValueIds> ExpandSchemaFunction(ImportState& state, Scope& caller,
                                             const FunctionCall& call,
                                             const onnx::OpSchema& schema);

}  // namespace onnxd
