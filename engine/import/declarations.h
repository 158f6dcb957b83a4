// Checks the declared types and shapes of values against the inferred ones.
#pragma once

#include "engine/import/scope.h"

namespace onnxd {

// Reads the declared type. Some exporters write a dynamic dimension as a negative size, or as a
// leading 0 at rank 2 or more. Such a dimension is read as dynamic, with a warning, and cleared in
// the proto.
absl::StatusOr<ValueInfo> ReadDeclaredType(onnx::ValueInfoProto& declaration, const Place& place,
                                           FindingLog& log, const ValueInfo* actual = nullptr);

// Warns of a declaration that contradicts `actual`, and corrects it in the proto. For a model's own
// output, a contradicting element type is an error, since clients are written to the declared one.
void CheckDeclaration(onnx::ValueInfoProto& declaration, const ValueInfo& actual,
                      bool is_model_output, const Place& place, FindingLog& log);

// The value as a client sees it: `info`, plus the declared dimension names.
ValueSpec MakeSpec(const onnx::ValueInfoProto& declaration, const ValueInfo& info);

}  // namespace onnxd
