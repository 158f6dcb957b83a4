// Values as ONNX's test data stores them.
#pragma once

#include <string>
#include <string_view>

#include "engine/graph/report.h"
#include "engine/tensor/value.h"

namespace onnxd {

struct NamedValue {
  std::string name;
  Value value;
};

// A tensor as a serialized TensorProto, the form of ONNX's test data. The name may be empty.
absl::StatusOr<NamedValue> ParseTensorProto(std::string_view bytes);
absl::StatusOr<std::string> SerializeTensorProto(std::string_view name, const Tensor& tensor);

// Parses a value of any kind: `spec` says whether the bytes are a TensorProto, a
// SequenceProto or an OptionalProto, which the bytes alone do not tell.
absl::StatusOr<Value> ParseValueProto(const ValueSpec& spec, std::string_view bytes);
absl::StatusOr<std::string> SerializeValueProto(const ValueSpec& spec, const Value& value);

}  // namespace onnxd
