// Converts attributes from the forms that exporters write to the forms that the schemas require.
#pragma once

#include <onnx/onnx_pb.h>

#include <optional>

#include "engine/graph/attributes.h"
#include "engine/import/finding_log.h"
#include "engine/import/tensors/tensor_decoder.h"

namespace onnxd {

using AttributeForm = onnx::AttributeProto::AttributeType;

// Rewrites the attribute in the `expected` form, with a warning, if it is in another that means the
// same: one int for a list, an int for a float, a missing type field. With UNDEFINED expected, only
// the type field is repaired. False, with an error in the log, if the attribute has no unambiguous
// meaning.
bool NormalizeAttribute(onnx::AttributeProto& attribute, AttributeForm expected,
                        TensorDecoder& decoder, const Place& place, FindingLog& log);

// The value of a normalized attribute that is not a graph. Returns nullopt and logs an error if it
// cannot be read.
std::optional<Attribute> DecodeAttribute(onnx::AttributeProto& attribute, TensorDecoder& decoder,
                                         const Place& place, FindingLog& log);

// Converts a number, a string or a list of either to a tensor. A tensor is returned unchanged.
absl::StatusOr<Tensor> AttributeAsTensor(const Attribute& attribute);

}  // namespace onnxd
