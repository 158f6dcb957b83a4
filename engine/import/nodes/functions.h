// Calls of functions: the model's own, and those that ONNX or onnxd define operators by. A call is
// replaced by the function's nodes.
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

// These give a value for each of the call's outputs, or none at all after an error in the log.
ValueIds ExpandLocalFunction(ImportState& state, Scope& caller, const FunctionCall& call,
                             LocalFunction& function);
ValueIds ExpandFunctionOperator(ImportState& state, Scope& caller, const FunctionCall& call,
                                const FunctionOperator& function);
// Nothing if the schema has no body for this call.
std::optional<ValueIds> ExpandSchemaFunction(ImportState& state, Scope& caller,
                                             const FunctionCall& call,
                                             const onnx::OpSchema& schema);

}  // namespace onnxd
