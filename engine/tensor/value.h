#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

enum class ValueKind : uint8_t { kTensor, kSequence };

// What flows along an edge of a graph: a tensor, a sequence of tensors, or no value. An ONNX
// optional is represented by its content, or by no value if it is empty. Copies are cheap and share
// the elements.
class Value {
 public:
  Value() = default;
  Value(Tensor tensor) : tensor_(std::move(tensor)) {}  // NOLINT(google-explicit-constructor)

  // Copies the items that are borrowed, so a sequence always owns its content.
  static absl::StatusOr<Value> Sequence(DType dtype, std::vector<Tensor> items);

  bool is_tensor() const { return static_cast<bool>(tensor_); }
  bool is_sequence() const { return sequence_ != nullptr; }
  bool is_none() const { return !is_tensor() && !is_sequence(); }

  DType dtype() const { return is_sequence() ? sequence_->dtype : tensor_.dtype(); }
  // Null unless this is a tensor.
  const Tensor& tensor() const { return tensor_; }
  Tensor& tensor() { return tensor_; }
  // Empty unless this is a sequence.
  std::span<const Tensor> items() const {
    return is_sequence() ? sequence_->items : std::span<const Tensor>();
  }

  // This sequence with one item more or less, at a position that must be in range. At either end
  // that takes amortized constant time, so a loop that builds a list is linear.
  absl::StatusOr<Value> WithItem(int64_t position, Tensor item) const;
  absl::StatusOr<Value> WithoutItem(int64_t position) const;

  // Returns a value that owns its memory, copying it if it is borrowed.
  absl::StatusOr<Value> Owned() const;

 private:
  struct Slots;
  struct Items {
    DType dtype;
    std::span<const Tensor> items;
    std::shared_ptr<Slots> slots;
  };

  static Value Viewing(DType dtype, std::span<const Tensor> items, std::shared_ptr<Slots> slots);
  // Returns nullopt unless the position is at an end of the sequence, and the slot beyond that end
  // is free.
  std::optional<Value> GrowInPlace(int64_t position, const Tensor& item) const;
  // Returns an edited copy of the sequence, in newly allocated slots.
  absl::StatusOr<Value> Spliced(int64_t position, int64_t erased,
                                std::span<const Tensor> inserted) const;

  Tensor tensor_;
  std::shared_ptr<const Items> sequence_;
};

}  // namespace onnxd
