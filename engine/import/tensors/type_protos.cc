#include "engine/import/tensors/type_protos.h"

#include <onnx/onnx_pb.h>

#include "engine/base/status.h"

namespace onnxd {
namespace {

template <typename TensorType>
absl::StatusOr<ValueInfo> ReadTensorType(const TensorType& type) {
  const std::optional<DType> dtype = DTypeFromOnnx(type.elem_type());
  if (type.elem_type() >= kDTypeCount) {
    return Unsupported("element type %d is newer than those that onnxd knows", type.elem_type());
  }
  if (!dtype) return Invalid("it has no element type");
  ValueInfo info = ValueInfo::Unranked(*dtype);
  info.has_rank = type.has_shape();
  for (const onnx::TensorShapeProto::Dimension& dim : type.shape().dim()) {
    info.shape.push_back(dim.has_dim_value() ? std::max(dim.dim_value(), kUnknown) : kUnknown);
  }
  return info;
}

}  // namespace

absl::StatusOr<ValueInfo> ReadType(const onnx::TypeProto& type) {
  switch (type.value_case()) {
    case onnx::TypeProto::kTensorType:
      return ReadTensorType(type.tensor_type());
    case onnx::TypeProto::kSparseTensorType:
      return ReadTensorType(type.sparse_tensor_type());
    case onnx::TypeProto::kSequenceType: {
      ASSIGN_OR_RETURN(ValueInfo info, ReadType(type.sequence_type().elem_type()));
      if (!info.is_tensor()) return Unsupported("a sequence may hold only tensors");
      info.kind = ValueKind::kSequence;
      return info;
    }
    case onnx::TypeProto::kOptionalType: {
      ASSIGN_OR_RETURN(ValueInfo info, ReadType(type.optional_type().elem_type()));
      if (info.optional) return Invalid("an optional cannot hold an optional");
      info.optional = true;
      return info;
    }
    case onnx::TypeProto::kMapType:
      return Unsupported("a map may be only a model's own input, or the result of ZipMap");
    case onnx::TypeProto::VALUE_NOT_SET:
      return Invalid("it has no type");
    default:
      return Unsupported("its type is opaque");
  }
}

void WriteType(const ValueInfo& info, onnx::TypeProto& type) {
  type.Clear();
  onnx::TypeProto* inner = &type;
  if (info.optional) inner = inner->mutable_optional_type()->mutable_elem_type();
  if (info.kind == ValueKind::kSequence)
    inner = inner->mutable_sequence_type()->mutable_elem_type();
  inner->mutable_tensor_type()->set_elem_type(static_cast<int>(info.dtype));
  if (!info.has_rank) return;
  onnx::TensorShapeProto& shape = *inner->mutable_tensor_type()->mutable_shape();
  for (const int64_t size : info.shape) {
    onnx::TensorShapeProto::Dimension& dim = *shape.add_dim();
    if (IsKnown(size)) dim.set_dim_value(size);
  }
}

}  // namespace onnxd
