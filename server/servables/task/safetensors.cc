#include "server/servables/task/safetensors.h"

#include <cstring>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_reader.h"

namespace onnxd {
namespace {

absl::StatusOr<Shape> ReadSizes(const JsonValue& entry, std::string_view key) {
  ASSIGN_OR_RETURN(const auto* list, entry.Required<JsonValue::Array>(key));
  Shape sizes;
  for (const JsonValue& size : *list) {
    if (size.As<int64_t>() == nullptr || *size.As<int64_t>() < 0) {
      return Invalid("expected integers of 0 or more in %s", Quoted(key));
    }
    sizes.push_back(*size.As<int64_t>());
  }
  return sizes;
}

absl::StatusOr<Tensor> ReadEntry(const JsonValue& entry, std::string_view data) {
  ASSIGN_OR_RETURN(const std::string* type, entry.Required<std::string>("dtype"));
  const DType dtype = *type == "F32"    ? DType::kFloat32
                      : *type == "F16"  ? DType::kFloat16
                      : *type == "BF16" ? DType::kBFloat16
                                        : DType::kUndefined;
  if (dtype == DType::kUndefined) {
    return Unsupported("expected F32, F16 or BF16, but got %s", Quoted(*type));
  }
  ASSIGN_OR_RETURN(const Shape shape, ReadSizes(entry, "shape"));
  ASSIGN_OR_RETURN(const Shape offsets, ReadSizes(entry, "data_offsets"));
  RETURN_IF_ERROR(CheckElementCount(shape));
  const int64_t bytes = ElementCount(shape) * ElementSize(dtype);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes || offsets[1] > std::ssize(data)) {
    return Invalid("it needs %d bytes, but its offsets are %s in %d bytes of data", bytes,
                   ShapeString(offsets), data.size());
  }
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, shape));
  data.copy(tensor.mutable_data<char>(), bytes, offsets[0]);
  return AsFloat32(tensor);
}

}  // namespace

absl::StatusOr<Tensor> ReadSafetensor(std::string_view file, std::string_view name) {
  uint64_t header_bytes = 0;
  if (file.size() >= sizeof(header_bytes)) {
    std::memcpy(&header_bytes, file.data(), sizeof(header_bytes));
    file.remove_prefix(sizeof(header_bytes));
  }
  if (header_bytes == 0 || header_bytes > file.size()) {
    return Invalid("it is cut short, or not in the safetensors format");
  }
  ASSIGN_OR_RETURN(const JsonTree header, ParseJsonFile(std::string(file.substr(0, header_bytes))));
  const JsonValue* entry = header.root.Find(name);
  if (entry == nullptr) return Invalid("it has no tensor %s", Quoted(name));
  absl::StatusOr<Tensor> tensor = ReadEntry(*entry, file.substr(header_bytes));
  RETURN_IF_ERROR(At(Quoted(name), tensor.status()));
  return tensor;
}

absl::StatusOr<Tensor> AsFloat32(const Tensor& tensor) {
  if (tensor.dtype() == DType::kFloat32) return tensor;
  ASSIGN_OR_RETURN(Tensor floats, Tensor::Allocate(DType::kFloat32, tensor.shape()));
  for (int64_t i = 0; i < tensor.size(); ++i) {
    floats.mutable_data<float>()[i] = static_cast<float>(tensor.DoubleAt(i));
  }
  return floats;
}

}  // namespace onnxd
