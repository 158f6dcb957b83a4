// Which operator a node is, and whether its operands fit it.
#pragma once

#include <optional>
#include <span>

#include "engine/graph/operator_registry.h"
#include "engine/import/scope.h"

namespace onnx {
class OpSchema;
}

namespace onnxd {

// At least one of the two is set. With no spec, the schema has a function body.
struct Signature {
  const onnx::OpSchema* schema = nullptr;
  const OperatorSpec* spec = nullptr;
  int version = 1;
};

// Nothing, with an error in the log, for an operator that onnxd cannot run.
std::optional<Signature> ResolveOperator(const Scope& scope, const onnx::NodeProto& node,
                                         const Place& place, FindingLog& log);

// Both log every error, and are false if there was one. Absent inputs are null.
bool CheckArity(const Signature& signature, const onnx::NodeProto& node,
                std::span<const ValueInfo* const> inputs, const Place& place, FindingLog& log);
bool CheckInputTypes(const Signature& signature, const onnx::NodeProto& node,
                     std::span<const ValueInfo* const> inputs, const Place& place, FindingLog& log);

inline bool IsHalf(DType type) { return type == DType::kFloat16 || type == DType::kBFloat16; }

// The type through which an operator that lacks `type` serves it exactly, or with one rounding at
// the end; `type` itself if the operator has it; nothing if there is none.
std::optional<DType> ComputeType(const OperatorSpec& spec, DType type);

// The types of the typed input that run, natively or through ComputeType.
DTypeSet ServedTypes(const OperatorSpec& spec, const onnx::OpSchema* schema);

}  // namespace onnxd
