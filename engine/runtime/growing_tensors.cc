#include "engine/runtime/growing_tensors.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "engine/base/memory.h"
#include "engine/ops/movement/concat.h"

namespace onnxd {
namespace {

// Copying less than this takes no longer than the rest of an iteration.
constexpr int64_t kLeastBytes = 4096;

}  // namespace

Tensor GrowingTensors::Append(const Node& node, std::span<const Value* const> inputs) {
  if (inputs[0] == nullptr) return {};
  const Tensor& head = inputs[0]->tensor();
  if (!head.owns_elements() || head.dtype() == DType::kString || head.byte_size() < kLeastBytes) {
    return {};
  }
  const std::optional<Shape> shape = EndToEndShape(*node.op, inputs);
  if (!shape) return {};

  const int64_t bytes = ElementCount(*shape) * ElementSize(head.dtype());
  Growth& growth = growths_[&node];
  const Growth last = std::exchange(growth, {.bytes = bytes});
  // If the additions are this large, copying the head as well is amortized already.
  if (head.byte_size() != last.bytes || bytes > 2 * head.byte_size()) return {};

  std::shared_ptr<void> block = last.block.lock();
  if (block.get() == head.data() && bytes <= last.capacity) {
    growth.capacity = last.capacity;
  } else {
    const int64_t capacity = bytes + head.byte_size() / 2;
    const absl::StatusOr<Buffer> larger = Buffer::Allocate(capacity);
    if (!larger.ok()) return {};
    std::copy_n(head.data(), head.byte_size(), larger->data());
    block = larger->owner();
    growth.capacity = capacity;
  }
  growth.block = block;
  std::byte* end = static_cast<std::byte*>(block.get()) + head.byte_size();
  for (const Value* tail : inputs.subspan(1)) {
    end = std::copy_n(tail->tensor().data(), tail->tensor().byte_size(), end);
  }
  return Tensor::Borrow(head.dtype(), *shape, block.get(), block);
}

}  // namespace onnxd
