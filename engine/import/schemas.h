// What ONNX's schema registry says of each operator, in the engine's terms.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "engine/graph/value_info.h"

namespace onnx {
class OpSchema;
class TypeProto;
}  // namespace onnx

namespace onnxd {

// The newest file format that the importer knows.
inline constexpr int64_t kMaxIrVersion = 13;

// "" for both spellings of the default domain.
std::string_view CanonicalDomain(std::string_view domain);
// "ai.onnx" for the default domain.
std::string_view DomainName(std::string_view domain);

// The newest opset whose operators are known; nothing for a domain that onnxd does not know. The
// registry itself answers for any future opset, with definitions that may no longer hold.
std::optional<int64_t> MaxOpset(std::string_view domain);

// The form that an operator has in an opset, its first form, and its newest; null if there is none.
const onnx::OpSchema* FindSchema(const std::string& domain, const std::string& name, int64_t opset);
const onnx::OpSchema* FirstSchema(const std::string& domain, const std::string& name);
const onnx::OpSchema* NewestSchema(const onnx::OpSchema& schema);

// The formal parameter that an actual one falls to, the last being variadic.
struct Parameter {
  std::string_view name;
  // Parameters with the same constraint have the same type.
  std::string_view constraint;
  bool required = false;
  bool homogeneous = true;
};
Parameter InputParameter(const onnx::OpSchema& schema, int index);
Parameter OutputParameter(const onnx::OpSchema& schema, int index);

// The element types that an input may have in the kind of value that `like` is.
DTypeSet AllowedTypes(const onnx::OpSchema& schema, int input, const ValueInfo& like);
// "float32 or int64", "a sequence": for messages.
std::string DescribeAllowedTypes(const onnx::OpSchema& schema, int input, const ValueInfo& like);

// Types to and from their protos. Sizes that are not plain numbers are kUnknown.
absl::StatusOr<ValueInfo> ReadType(const onnx::TypeProto& type);
void WriteType(const ValueInfo& info, onnx::TypeProto& type);

}  // namespace onnxd
