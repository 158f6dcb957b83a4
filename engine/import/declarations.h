// Checks the declared types and shapes of values against the inferred ones.
#pragma once

#include "engine/import/scope.h"

namespace onnxd {

// The declared type. A size that is negative, or is a leading 0 at rank 2 or more, is how some
// exporters write a dynamic one: it is read so, with a warning, and cleared in the proto.
absl::StatusOr<ValueInfo> ReadDeclaredType(onnx::ValueInfoProto& declaration, const Place& place,
                                           FindingLog& log, const ValueInfo* actual = nullptr);

// Warns of a declaration that contradicts `actual`, and corrects it in the proto. For a model's own
// output, a contradicting element type is an error, since clients are written to the declared one.
void CheckDeclaration(onnx::ValueInfoProto& declaration, const ValueInfo& actual,
                      bool is_model_output, const Place& place, FindingLog& log);

// As a client sees the value: `info`, with the names of the declared sizes.
ValueSpec MakeSpec(const onnx::ValueInfoProto& declaration, const ValueInfo& info);

}  // namespace onnxd
