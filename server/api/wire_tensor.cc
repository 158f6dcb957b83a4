#include "server/api/wire_tensor.h"

#include <utf8_validity.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

static_assert(std::endian::native == std::endian::little, "raw tensors are little-endian");

using Datatype = std::pair<DType, std::string_view>;
constexpr auto kDatatypes = std::to_array<Datatype>({{DType::kFloat32, "FP32"},
                                                     {DType::kFloat64, "FP64"},
                                                     {DType::kFloat16, "FP16"},
                                                     {DType::kBFloat16, "BF16"},
                                                     {DType::kInt8, "INT8"},
                                                     {DType::kInt16, "INT16"},
                                                     {DType::kInt32, "INT32"},
                                                     {DType::kInt64, "INT64"},
                                                     {DType::kUint8, "UINT8"},
                                                     {DType::kUint16, "UINT16"},
                                                     {DType::kUint32, "UINT32"},
                                                     {DType::kUint64, "UINT64"},
                                                     {DType::kBool, "BOOL"},
                                                     {DType::kString, "BYTES"}});

constexpr int64_t kMaxWireRank = 1024;
constexpr size_t kLengthBytes = sizeof(uint32_t);

// Takes element `index` off the front of `bytes`.
absl::StatusOr<std::string_view> NextString(std::string_view& bytes, int64_t index) {
  uint32_t length = 0;
  if (bytes.size() < kLengthBytes) {
    return Invalid("BYTES element %d needs a 4-byte length, but only %d bytes are left", index,
                   bytes.size());
  }
  std::memcpy(&length, bytes.data(), kLengthBytes);
  bytes.remove_prefix(kLengthBytes);
  if (length > bytes.size()) {
    return Invalid("BYTES element %d has the length %d, but only %d bytes are left", index, length,
                   bytes.size());
  }
  const std::string_view element = bytes.substr(0, length);
  bytes.remove_prefix(length);
  return element;
}

absl::StatusOr<Tensor> StringsFromRaw(Dims shape, std::string_view bytes) {
  int64_t count = 0;
  for (std::string_view rest = bytes; !rest.empty(); ++count) {
    RETURN_IF_ERROR(NextString(rest, count).status());
  }
  ASSIGN_OR_RETURN(Tensor tensor, AllocateWireTensor(DType::kString, shape, count));
  for (std::string& element : tensor.mutable_values<std::string>()) element = *NextString(bytes, 0);
  return tensor;
}

}  // namespace

std::string_view DatatypeName(DType dtype) {
  const auto found = std::ranges::find(kDatatypes, dtype, &Datatype::first);
  return found == kDatatypes.end() ? std::string_view() : found->second;
}

absl::StatusOr<DType> ParseDatatype(std::string_view name) {
  const auto found = std::ranges::find(kDatatypes, name, &Datatype::second);
  if (found != kDatatypes.end()) return found->first;
  const auto append = [](std::string* out, const Datatype& type) { out->append(type.second); };
  return Invalid("expected a datatype (%s), but got %s", absl::StrJoin(kDatatypes, ", ", append),
                 Quoted(name));
}

std::string WireName(std::string_view name) {
  return utf8_range::IsStructurallyValid(name) ? std::string(name) : Printable(name);
}

std::optional<Shape> ShapeForCount(Shape pattern, int64_t count) {
  if (std::ranges::count(pattern, kUnknown) > 1 && pattern[0] == kUnknown) pattern[0] = 1;
  if (std::ranges::count(pattern, kUnknown) > 1) return std::nullopt;
  if (auto* const dynamic = std::ranges::find(pattern, kUnknown); dynamic != pattern.end()) {
    *dynamic = 1;
    *dynamic = count / std::max<int64_t>(ElementCount(pattern), 1);
  }
  return pattern;
}

absl::StatusOr<int64_t> CountWireElements(Dims shape) {
  if (std::ssize(shape) > kMaxWireRank) {
    return Invalid("expected a shape of at most %d sizes, but got %d", kMaxWireRank, shape.size());
  }
  if (!IsKnown(shape)) {
    return Invalid("expected sizes of 0 or more, but got the shape [%s]",
                   absl::StrJoin(shape, ","));
  }
  if (const absl::Status status = CheckElementCount(shape); !status.ok()) {
    return absl::InvalidArgumentError(status.message());
  }
  return ElementCount(shape);
}

absl::StatusOr<Tensor> AllocateWireTensor(DType dtype, Dims shape, int64_t count) {
  ASSIGN_OR_RETURN(const int64_t expected, CountWireElements(shape));
  if (count != expected) {
    return Invalid("%s%s needs %s, but %d came", DatatypeName(dtype), ShapeString(shape),
                   Counted(expected, "element"), count);
  }
  return Tensor::Allocate(dtype, shape);
}

absl::StatusOr<Tensor> TensorFromRaw(DType dtype, Dims shape, std::string_view bytes) {
  if (dtype == DType::kString) return StringsFromRaw(shape, bytes);
  ASSIGN_OR_RETURN(const int64_t count, CountWireElements(shape));
  const int64_t width = ElementSize(dtype);
  if (std::ssize(bytes) != count * width) {
    return Invalid("%s%s needs %d bytes, but %d came", DatatypeName(dtype), ShapeString(shape),
                   count * width, bytes.size());
  }
  const bool aligned = reinterpret_cast<uintptr_t>(bytes.data()) % width == 0;
  if (aligned && count > 0 && dtype != DType::kBool) {
    return Tensor::Borrow(dtype, shape, bytes.data());
  }
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, shape));
  if (dtype == DType::kBool) {
    // Kernels rely on bools being exactly 0 or 1.
    std::ranges::transform(bytes, tensor.mutable_data<bool>(), [](char byte) { return byte != 0; });
  } else {
    std::ranges::copy(bytes, tensor.mutable_data<char>());
  }
  return tensor;
}

absl::StatusOr<Reservation> ReserveCharacters(std::span<const NamedValue> inputs) {
  int64_t bytes = 0;
  for (const NamedValue& input : inputs) {
    if (input.value.dtype() == DType::kString) bytes += RawSize(input.value.tensor());
  }
  return bytes == 0 ? Reservation() : Reservation::Make(bytes);
}

int64_t RawSize(const Tensor& tensor) {
  if (tensor.dtype() != DType::kString) return tensor.byte_size();
  int64_t size = 0;
  for (const std::string& element : tensor.values<std::string>()) {
    size += kLengthBytes + element.size();
  }
  return size;
}

void WriteRaw(const Tensor& tensor, char* out) {
  if (tensor.dtype() != DType::kString) {
    std::copy_n(tensor.data<char>(), tensor.byte_size(), out);
    return;
  }
  for (const std::string& element : tensor.values<std::string>()) {
    const auto length = static_cast<uint32_t>(element.size());
    std::memcpy(out, &length, kLengthBytes);
    out = std::ranges::copy(element, out + kLengthBytes).out;
  }
}

void AppendRaw(const Tensor& tensor, std::string& out) {
  if (tensor.dtype() != DType::kString) {
    out.append(tensor.data<char>(), tensor.byte_size());
    return;
  }
  const size_t start = out.size();
  out.resize(start + RawSize(tensor));
  WriteRaw(tensor, &out[start]);
}

}  // namespace onnxd
