// What ONNX's schema registry says of each operator, in the engine's terms.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/graph/value_info.h"

namespace onnx {
class OpSchema;
}  // namespace onnx

namespace onnxd {

// An operator's schema in the given opset, its first schema, and its newest. Null if there is no
// such schema.
const onnx::OpSchema* FindSchema(const std::string& domain, const std::string& name, int64_t opset);
const onnx::OpSchema* FirstSchema(const std::string& domain, const std::string& name);
const onnx::OpSchema* NewestSchema(const onnx::OpSchema& schema);

// The schema of the same operator, in any opset, that has this attribute; null if none has.
const onnx::OpSchema* SchemaWithAttribute(const onnx::OpSchema& schema, const std::string& name);

// The formal parameter that an actual input or output maps to. The last one may be variadic.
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

}  // namespace onnxd
