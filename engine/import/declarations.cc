#include "engine/import/declarations.h"

#include "absl/strings/str_cat.h"
#include "engine/import/tensors/type_protos.h"

namespace onnxd {
namespace {

// Corrects what is wrong and keeps the rest, such as the names of dynamic dimensions.
void Correct(const ValueInfo& declared, const ValueInfo& actual, onnx::TypeProto& type) {
  if (!type.has_tensor_type() || !actual.is_tensor() ||
      (actual.has_rank && declared.has_rank && declared.rank() != actual.rank())) {
    return WriteType(actual, type);
  }
  onnx::TypeProto::Tensor& tensor = *type.mutable_tensor_type();
  tensor.set_elem_type(static_cast<int>(actual.dtype));
  for (int axis = 0; axis < std::min(declared.rank(), actual.rank()); ++axis) {
    if (SurelyDiffer(declared.dim(axis), actual.dim(axis))) {
      tensor.mutable_shape()->mutable_dim(axis)->set_dim_value(actual.dim(axis));
    }
  }
}

}  // namespace

absl::StatusOr<ValueInfo> ReadDeclaredType(onnx::ValueInfoProto& declaration, const Place& place,
                                           FindingLog& log, const ValueInfo* actual) {
  const int rank = declaration.type().tensor_type().shape().dim_size();
  const bool really_empty = actual != nullptr && (!actual->has_rank || actual->size() == 0);
  for (int axis = 0; axis < rank; ++axis) {
    auto& dim =
        *declaration.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim(axis);
    const bool zero_batch = axis == 0 && rank >= 2 && dim.dim_value() == 0 && !really_empty;
    if (!dim.has_dim_value() || !(dim.dim_value() < 0 || zero_batch)) continue;
    log.Warn("size-written-as-number", place,
             absl::StrCat("axis ", axis, " has the size ", dim.dim_value(),
                          ", where a dynamic dimension should have a name or no value"),
             "It is read as free");
    dim.clear_dim_value();
  }
  return ReadType(declaration.type());
}

void CheckDeclaration(onnx::ValueInfoProto& declaration, const ValueInfo& actual,
                      bool is_model_output, const Place& place, FindingLog& log) {
  if (IsInvalid(actual)) return;
  const absl::StatusOr<ValueInfo> declared = ReadDeclaredType(declaration, place, log, &actual);
  if (!declared.ok()) {
    if (!is_model_output) return;
    log.Warn("output-type-missing", place, declared.status().message(),
             absl::StrCat("It is ", actual.ToString()));
    return WriteType(actual, *declaration.mutable_type());
  }
  const bool types_differ = declared->dtype != actual.dtype || declared->kind != actual.kind;
  if (!types_differ && !ShapesContradict(*declared, actual)) return;
  const std::string message =
      absl::StrCat("it is declared as ", declared->ToString(), ", but is ", actual.ToString());
  if (types_differ && is_model_output) {
    return log.Error("output-type-mismatch", place, message,
                     "Correct the declaration, or Cast the result to the declared type");
  }
  log.Warn("declaration-stale", place, message, "The declaration is set aside");
  Correct(*declared, actual, *declaration.mutable_type());
}

ValueSpec MakeSpec(const onnx::ValueInfoProto& declaration, const ValueInfo& info) {
  ValueSpec spec = {.name = declaration.name(),
                    .kind = info.kind,
                    .optional = info.optional,
                    .dtype = info.dtype,
                    .has_rank = info.has_rank,
                    .shape = info.shape};
  spec.dim_names.resize(info.rank());
  const auto& dims = declaration.type().tensor_type().shape().dim();
  for (int axis = 0; axis < info.rank(); ++axis) {
    if (IsKnown(info.dim(axis))) continue;
    spec.shape[axis] = kUnknown;
    if (dims.size() == info.rank()) spec.dim_names[axis] = dims[axis].dim_param();
  }
  return spec;
}

}  // namespace onnxd
