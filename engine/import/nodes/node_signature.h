// Resolves a node's operator, and checks the node's operands against it.
#pragma once

#include <optional>
#include <span>

#include "engine/graph/operator_registry.h"
#include "engine/import/scope.h"

namespace onnx {
class OpSchema;
}

namespace onnxd {

// At least one of the spec and the schema is set. With no spec, the schema has a function body.
struct Signature {
  const onnx::OpSchema* schema = nullptr;
  const OperatorSpec* spec = nullptr;
  int version = 1;
};

// Returns nullopt and logs an error for an operator that onnxd cannot run.
std::optional<Signature> ResolveOperator(const Scope& scope, const onnx::NodeProto& node,
                                         const Place& place, FindingLog& log);

// Both checks log every error, and return false if there was one. Absent inputs are null.
bool CheckArity(const Signature& signature, const onnx::NodeProto& node,
                std::span<const ValueInfo* const> inputs, const Place& place, FindingLog& log);
bool CheckInputTypes(const Signature& signature, const onnx::NodeProto& node,
                     std::span<const ValueInfo* const> inputs, const Place& place, FindingLog& log);

inline bool IsHalf(DType type) { return type == DType::kFloat16 || type == DType::kBFloat16; }

// The type in which the operator computes `type`: `type` itself if it has a kernel for it, or else
// a wider type that gives the exact result or rounds once at the end. Returns nullopt if there is
// no such type.
std::optional<DType> ComputeType(const OperatorSpec& spec, DType type);

// The types that the operator's typed input supports, natively or through ComputeType.
DTypeSet ServedTypes(const OperatorSpec& spec, const onnx::OpSchema* schema);

}  // namespace onnxd
