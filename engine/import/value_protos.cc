#include "engine/import/value_protos.h"

#include <onnx/onnx-data.pb.h>
#include <onnx/onnx_pb.h>

#include "engine/base/status.h"
#include "engine/import/tensors/tensor_decoder.h"

namespace onnxd {
namespace {

template <typename Proto>
absl::StatusOr<Proto> Parse(std::string_view bytes, std::string_view what) {
  Proto proto;
  if (!proto.ParseFromString(bytes)) return Invalid("the bytes are not a serialized %s", what);
  return proto;
}

template <typename Proto>
absl::StatusOr<std::string> Serialize(const Proto& proto) {
  if (proto.ByteSizeLong() > static_cast<size_t>(std::numeric_limits<int>::max())) {
    return Invalid("a protobuf message holds at most 2 GiB");
  }
  return proto.SerializeAsString();
}

absl::StatusOr<Value> DecodeValue(onnx::TensorProto& proto, DType /*item_type*/) {
  const ModelLimits limits;
  FindingLog log;
  FileSnapshot no_files;
  Tensor tensor = TensorDecoder({}, no_files, limits, log).Decode(proto, {});
  if (!tensor) return absl::InvalidArgumentError(log.Take().back().message);
  return tensor;
}

absl::StatusOr<Value> DecodeValue(onnx::SequenceProto& proto, DType item_type) {
  std::vector<Tensor> items;
  for (onnx::TensorProto& item : *proto.mutable_tensor_values()) {
    ASSIGN_OR_RETURN(const Value value, DecodeValue(item, item_type));
    items.push_back(value.tensor());
  }
  return Value::Sequence(item_type, std::move(items));
}

absl::StatusOr<Value> DecodeValue(onnx::OptionalProto& proto, DType item_type) {
  if (proto.has_tensor_value()) return DecodeValue(*proto.mutable_tensor_value(), item_type);
  if (proto.has_sequence_value()) return DecodeValue(*proto.mutable_sequence_value(), item_type);
  return Value();
}

template <typename Proto>
absl::StatusOr<Value> ParseAs(std::string_view bytes, std::string_view what, DType item_type) {
  ASSIGN_OR_RETURN(Proto proto, Parse<Proto>(bytes, what));
  return DecodeValue(proto, item_type);
}

void EncodeSequence(const Value& value, onnx::SequenceProto& proto) {
  proto.set_elem_type(onnx::SequenceProto::TENSOR);
  for (const Tensor& item : value.items()) EncodeTensor(item, *proto.add_tensor_values());
}

bool IsOptionalType(const ValueSpec& spec) { return spec.optional && !spec.has_default; }

}  // namespace

absl::StatusOr<NamedValue> ParseTensorProto(std::string_view bytes) {
  ASSIGN_OR_RETURN(auto proto, Parse<onnx::TensorProto>(bytes, "TensorProto"));
  ASSIGN_OR_RETURN(Value value, DecodeValue(proto, DType::kUndefined));
  return NamedValue{proto.name(), std::move(value)};
}

absl::StatusOr<std::string> SerializeTensorProto(std::string_view name, const Tensor& tensor) {
  onnx::TensorProto proto;
  proto.set_name(name);
  EncodeTensor(tensor, proto);
  return Serialize(proto);
}

absl::StatusOr<Value> ParseValueProto(const ValueSpec& spec, std::string_view bytes) {
  if (IsOptionalType(spec)) return ParseAs<onnx::OptionalProto>(bytes, "OptionalProto", spec.dtype);
  if (spec.kind == ValueKind::kSequence) {
    return ParseAs<onnx::SequenceProto>(bytes, "SequenceProto", spec.dtype);
  }
  return ParseAs<onnx::TensorProto>(bytes, "TensorProto", spec.dtype);
}

absl::StatusOr<std::string> SerializeValueProto(const ValueSpec& spec, const Value& value) {
  if (IsOptionalType(spec)) {
    onnx::OptionalProto proto;
    proto.set_name(spec.name);
    if (value.is_tensor()) {
      proto.set_elem_type(onnx::OptionalProto::TENSOR);
      EncodeTensor(value.tensor(), *proto.mutable_tensor_value());
    } else if (value.is_sequence()) {
      proto.set_elem_type(onnx::OptionalProto::SEQUENCE);
      EncodeSequence(value, *proto.mutable_sequence_value());
    }
    return Serialize(proto);
  }
  if (!value.is_sequence()) return SerializeTensorProto(spec.name, value.tensor());
  onnx::SequenceProto proto;
  proto.set_name(spec.name);
  EncodeSequence(value, proto);
  return Serialize(proto);
}

}  // namespace onnxd
