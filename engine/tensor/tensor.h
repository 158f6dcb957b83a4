#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/tensor/dtype.h"
#include "engine/tensor/shape.h"

namespace onnxd {

// A dense, row-major array of a known shape. Copies share the elements, which only the code that
// allocated them may write, and only until it hands the tensor on. Strings are std::string.
//
// A tensor either shares ownership of its elements, or borrows them: a kernel's inputs are usually
// borrowed from an arena and are valid only during the call. Call Owned() to keep one.
class Tensor {
 public:
  // The null tensor, which represents an absent tensor.
  Tensor() = default;

  // Allocates uninitialized elements; strings start empty. Counted against the memory budget.
  static absl::StatusOr<Tensor> Allocate(DType dtype, Dims shape);
  static absl::StatusOr<Tensor> Zeros(DType dtype, Dims shape);

  // A copy of `values`, which must be as many as the shape says.
  template <typename T>
  static absl::StatusOr<Tensor> Of(Dims shape, std::span<const T> values) {
    absl::StatusOr<Tensor> tensor = AllocateFor(DTypeOf<T>(), shape, std::ssize(values));
    if (!tensor.ok()) return tensor;
    std::ranges::copy(values, tensor->mutable_data<T>());
    if constexpr (std::is_same_v<T, std::string>) {
      if (absl::Status reserved = tensor->ReserveCharacters(); !reserved.ok()) return reserved;
    }
    return tensor;
  }
  template <typename T>
  static absl::StatusOr<Tensor> Vector(std::span<const T> values) {
    return Of<T>(Shape{std::ssize(values)}, values);
  }
  template <typename T>
  static absl::StatusOr<Tensor> Scalar(const T& value) {
    return Of<T>({}, {&value, 1});
  }

  // Wraps elements that `owner` keeps alive or, with no owner, that outlive the tensor and its
  // copies. They must be aligned for their type, and the shape must pass CheckElementCount.
  static Tensor Borrow(DType dtype, Dims shape, const void* data,
                       std::shared_ptr<const void> owner = nullptr);

  explicit operator bool() const { return dtype_ != DType::kUndefined; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t dim(int axis) const { return shape_[axis < 0 ? axis + rank() : axis]; }
  int64_t size() const { return size_; }
  int64_t byte_size() const { return size_ * ElementSize(dtype_); }
  bool owns_elements() const { return owner_ != nullptr; }
  // True if no other tensor shares the elements, so that nobody would see them change.
  bool is_sole_owner() const { return owner_.use_count() == 1; }

  // Unchecked: T is the element type, or one of its width.
  template <typename T = std::byte>
  const T* data() const {
    return static_cast<const T*>(data_);
  }
  template <typename T = std::byte>
  T* mutable_data() {
    return static_cast<T*>(data_);
  }
  template <typename T>
  std::span<const T> values() const {
    return {data<T>(), static_cast<size_t>(size_)};
  }
  template <typename T>
  std::span<T> mutable_values() {
    return {mutable_data<T>(), static_cast<size_t>(size_)};
  }

  // One element, converted. IntAt takes integers and bool; DoubleAt also float16 to float64.
  int64_t IntAt(int64_t index) const;
  double DoubleAt(int64_t index) const;
  Shape ToInts() const;

  // A view that shares the elements from `first` on, with a new shape that must not extend past
  // their end.
  Tensor View(Dims shape, int64_t first = 0) const;

  // Returns this tensor if it owns its elements, or else a copy.
  absl::StatusOr<Tensor> Owned() const;
  absl::StatusOr<Tensor> Copy() const;

  // The characters of strings are stored outside their tensor. Once they are written, this counts
  // them against the memory budget for as long as the elements live. It does nothing for other
  // types, for borrowed strings, or a second time. Of, Copy and the executor call it.
  absl::Status ReserveCharacters() const;
  // The memory that this tensor's own characters take; 0 for other types.
  int64_t CharacterBytes() const;
  // An upper bound on the length of the strings, which must no longer be written to. An allocation
  // is measured only once and as a whole, including the strings outside this view.
  int64_t MaxStringLength() const;

  // "float32[2,3]".
  std::string TypeString() const;

 private:
  static absl::StatusOr<Tensor> AllocateFor(DType dtype, Dims shape, int64_t count);

  DType dtype_ = DType::kUndefined;
  int64_t size_ = 0;
  Shape shape_;
  void* data_ = nullptr;
  std::shared_ptr<const void> owner_;
};

// Copies `count` elements of any type, strings included, between ranges that do not overlap.
void CopyElements(DType dtype, const void* from, int64_t count, void* to);

// Same type, same shape, same bits.
bool Identical(const Tensor& a, const Tensor& b);

}  // namespace onnxd
