#include "engine/tensor/tensor.h"

#include <atomic>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/tensor/half.h"

namespace onnxd {
namespace {

// The storage of a string tensor.
struct Strings {
  std::vector<std::string> elements;
  Reservation reservation;
  // The thread that sets the flag writes `characters`.
  std::atomic<bool> characters_reserved = false;
  Reservation characters;
  std::atomic<int64_t> max_length = kUnknown;
};

// The deleter's type tells this storage from the owners that Borrow is given.
struct DeleteStrings {
  void operator()(Strings* strings) const { delete strings; }
};

Strings* StringsOf(const std::shared_ptr<const void>& owner) {
  if (std::get_deleter<DeleteStrings>(owner) == nullptr) return nullptr;
  return static_cast<Strings*>(const_cast<void*>(owner.get()));
}

// Short strings are stored inline. Each longer one is a heap block, with the allocator's overhead.
int64_t HeapBytes(std::span<const std::string> strings) {
  constexpr int64_t kBlockOverhead = 16;
  const size_t inline_capacity = std::string().capacity();
  int64_t bytes = 0;
  for (const std::string& text : strings) {
    if (text.capacity() <= inline_capacity) continue;
    bytes += static_cast<int64_t>(text.capacity()) + kBlockOverhead;
  }
  return bytes;
}

int64_t Longest(std::span<const std::string> strings) {
  int64_t longest = 0;
  for (const std::string& text : strings) longest = std::max(longest, std::ssize(text));
  return longest;
}

}  // namespace

absl::StatusOr<Tensor> Tensor::Allocate(DType dtype, Dims shape) {
  if (!IsKnown(shape)) return Invalid("a tensor cannot have a negative size");
  RETURN_IF_ERROR(CheckElementCount(shape));
  const int64_t count = ElementCount(shape);
  if (dtype == DType::kString) {
    const std::shared_ptr<Strings> strings(new Strings, DeleteStrings());
    ASSIGN_OR_RETURN(strings->reservation, Reservation::Make(count * ElementSize(dtype)));
    strings->elements.resize(count);
    return Borrow(dtype, shape, strings->elements.data(), strings);
  }
  ASSIGN_OR_RETURN(const Buffer buffer, Buffer::Allocate(count * ElementSize(dtype)));
  return Borrow(dtype, shape, buffer.data(), buffer.owner());
}

absl::StatusOr<Tensor> Tensor::Zeros(DType dtype, Dims shape) {
  ASSIGN_OR_RETURN(Tensor tensor, Allocate(dtype, shape));
  if (dtype != DType::kString) std::memset(tensor.data_, 0, tensor.byte_size());
  return tensor;
}

absl::StatusOr<Tensor> Tensor::AllocateFor(DType dtype, Dims shape, int64_t count) {
  if (ElementCount(shape) != count) {
    return Invalid("shape %s does not hold %d values", ShapeString(shape), count);
  }
  return Allocate(dtype, shape);
}

Tensor Tensor::Borrow(DType dtype, Dims shape, const void* data,
                      std::shared_ptr<const void> owner) {
  Tensor tensor;
  tensor.dtype_ = dtype;
  tensor.size_ = ElementCount(shape);
  tensor.shape_.assign(shape.begin(), shape.end());
  tensor.data_ = const_cast<void*>(data);
  tensor.owner_ = std::move(owner);
  return tensor;
}

int64_t Tensor::IntAt(int64_t index) const {
  switch (ElementSize(dtype_)) {
    case 8:
      return data<int64_t>()[index];
    case 4:
      return dtype_ == DType::kInt32 ? int64_t{data<int32_t>()[index]} : data<uint32_t>()[index];
    case 2:
      return dtype_ == DType::kInt16 ? data<int16_t>()[index] : data<uint16_t>()[index];
    default:
      return IsSignedInteger(dtype_) ? data<int8_t>()[index] : data<uint8_t>()[index];
  }
}

double Tensor::DoubleAt(int64_t index) const {
  switch (dtype_) {
    case DType::kFloat32:
      return data<float>()[index];
    case DType::kFloat64:
      return data<double>()[index];
    case DType::kFloat16:
      return Float16ToFloat(data<uint16_t>()[index]);
    case DType::kBFloat16:
      return BFloat16ToFloat(data<uint16_t>()[index]);
    case DType::kUint64:
      return static_cast<double>(data<uint64_t>()[index]);
    default:
      return static_cast<double>(IntAt(index));
  }
}

Shape Tensor::ToInts() const {
  Shape ints(size_);
  for (int64_t i = 0; i < size_; ++i) ints[i] = IntAt(i);
  return ints;
}

Tensor Tensor::View(Dims shape, int64_t first) const {
  return Borrow(dtype_, shape, data() + first * ElementSize(dtype_), owner_);
}

absl::StatusOr<Tensor> Tensor::Owned() const {
  if (owns_elements() || !*this) return *this;
  return Copy();
}

absl::StatusOr<Tensor> Tensor::Copy() const {
  ASSIGN_OR_RETURN(Tensor copy, Allocate(dtype_, shape_));
  if (dtype_ == DType::kString) {
    Strings* const strings = StringsOf(copy.owner_);
    ASSIGN_OR_RETURN(strings->characters, Reservation::Make(CharacterBytes()));
    strings->characters_reserved = true;
  }
  CopyElements(dtype_, data_, size_, copy.data_);
  return copy;
}

absl::Status Tensor::ReserveCharacters() const {
  Strings* const strings = dtype_ == DType::kString ? StringsOf(owner_) : nullptr;
  if (strings == nullptr || strings->characters_reserved.exchange(true)) return absl::OkStatus();
  absl::StatusOr<Reservation> characters = Reservation::Make(HeapBytes(strings->elements));
  if (!characters.ok()) {
    strings->characters_reserved = false;
    return characters.status();
  }
  strings->characters = *std::move(characters);
  return absl::OkStatus();
}

int64_t Tensor::CharacterBytes() const {
  return dtype_ == DType::kString ? HeapBytes(values<std::string>()) : 0;
}

int64_t Tensor::MaxStringLength() const {
  Strings* const strings = StringsOf(owner_);
  if (strings == nullptr) return Longest(values<std::string>());
  if (strings->max_length == kUnknown) strings->max_length = Longest(strings->elements);
  return strings->max_length;
}

std::string Tensor::TypeString() const { return absl::StrCat(dtype_, ShapeString(shape_)); }

void CopyElements(DType dtype, const void* from, int64_t count, void* to) {
  if (dtype == DType::kString) {
    std::copy_n(static_cast<const std::string*>(from), count, static_cast<std::string*>(to));
  } else if (count > 0) {
    std::memcpy(to, from, count * ElementSize(dtype));
  }
}

bool Identical(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  if (a.dtype() == DType::kString) {
    return std::ranges::equal(a.values<std::string>(), b.values<std::string>());
  }
  return a.size() == 0 || std::memcmp(a.data(), b.data(), a.byte_size()) == 0;
}

}  // namespace onnxd
