// Types to and from their protos.
#pragma once

#include "engine/graph/value_info.h"

namespace onnx {
class TypeProto;
}

namespace onnxd {

// Dimensions that are not plain numbers become kUnknown.
absl::StatusOr<ValueInfo> ReadType(const onnx::TypeProto& type);
void WriteType(const ValueInfo& info, onnx::TypeProto& type);

}  // namespace onnxd
