#include "engine/tensor/value.h"

#include <algorithm>

#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"

namespace onnxd {
namespace {

// A Tensor, and the heap blocks that its elements cost beyond their own size.
constexpr int64_t kBytesPerItem = sizeof(Tensor) + 128;

absl::Status MakeItem(DType dtype, Tensor& item) {
  if (item.dtype() != dtype) {
    return Invalid("a sequence of %v cannot hold %s", dtype, item.TypeString());
  }
  if (!item.owns_elements()) {
    ASSIGN_OR_RETURN(item, item.Copy());
  }
  return absl::OkStatus();
}

}  // namespace

// Storage shared by a sequence and the sequences derived from it. Each sequence sees one range of
// the slots. There are free slots at both ends, so a sequence can grow without disturbing the
// others.
struct Value::Slots {
  // All sequences lie in [first, last).
  Slots(std::vector<Tensor> all, Tensor* used_first, Tensor* used_last, Reservation memory)
      : tensors(std::move(all)),
        reservation(std::move(memory)),
        first(used_first),
        last(used_last) {}

  std::vector<Tensor> tensors;  // Never resized.
  Reservation reservation;
  absl::Mutex mutex;
  Tensor* first ABSL_GUARDED_BY(mutex);
  Tensor* last ABSL_GUARDED_BY(mutex);
};

absl::StatusOr<Value> Value::Sequence(DType dtype, std::vector<Tensor> items) {
  for (Tensor& item : items) RETURN_IF_ERROR(MakeItem(dtype, item));
  ASSIGN_OR_RETURN(Reservation reservation, Reservation::Make(std::ssize(items) * kBytesPerItem));
  const std::span<Tensor> used = items;
  return Viewing(dtype, used,
                 std::make_shared<Slots>(std::move(items), used.data(), used.data() + used.size(),
                                         std::move(reservation)));
}

Value Value::Viewing(DType dtype, std::span<const Tensor> items, std::shared_ptr<Slots> slots) {
  Value value;
  value.sequence_ = std::make_shared<Items>(Items{dtype, items, std::move(slots)});
  return value;
}

absl::StatusOr<Value> Value::WithItem(int64_t position, Tensor item) const {
  RETURN_IF_ERROR(MakeItem(dtype(), item));
  if (std::optional<Value> grown = GrowInPlace(position, item)) return *std::move(grown);
  return Spliced(position, 0, {&item, 1});
}

std::optional<Value> Value::GrowInPlace(int64_t position, const Tensor& item) const {
  const std::span<const Tensor> own = items();
  const Tensor* const own_end = own.data() + own.size();
  Slots& slots = *sequence_->slots;
  const absl::MutexLock lock(slots.mutex);
  if (sequence_->slots.use_count() == 1) {
    // No other sequence is left to see the erased items, so their slots are free again.
    while (slots.first != own.data()) *slots.first++ = Tensor();
    while (slots.last != own_end) *--slots.last = Tensor();
  }
  if (position == std::ssize(own) && own_end == slots.last &&
      slots.last != slots.tensors.data() + slots.tensors.size()) {
    *slots.last++ = item;
    return Viewing(dtype(), {own.data(), own.size() + 1}, sequence_->slots);
  }
  if (position == 0 && own.data() == slots.first && slots.first != slots.tensors.data()) {
    *--slots.first = item;
    return Viewing(dtype(), {slots.first, own.size() + 1}, sequence_->slots);
  }
  return std::nullopt;
}

absl::StatusOr<Value> Value::WithoutItem(int64_t position) const {
  if (position == 0) return Viewing(dtype(), items().subspan(1), sequence_->slots);
  if (position + 1 == std::ssize(items())) {
    return Viewing(dtype(), items().first(position), sequence_->slots);
  }
  return Spliced(position, 1, {});
}

absl::StatusOr<Value> Value::Spliced(int64_t position, int64_t erased,
                                     std::span<const Tensor> inserted) const {
  const std::span<const Tensor> own = items();
  const int64_t count = std::ssize(own) - erased + std::ssize(inserted);
  // A sequence that grows at one end will probably keep growing, so that end gets as many free
  // slots as there are items.
  const bool grows = erased == 0;
  const int64_t free_before = grows && position == 0 ? count : count / 4;
  const int64_t free_after = grows && position == std::ssize(own) ? count : count / 4;
  const int64_t capacity = free_before + count + free_after;
  ASSIGN_OR_RETURN(Reservation reservation, Reservation::Make(capacity * kBytesPerItem));
  std::vector<Tensor> tensors(capacity);
  Tensor* const first = tensors.data() + free_before;
  Tensor* last = std::ranges::copy(own.first(position), first).out;
  last = std::ranges::copy(inserted, last).out;
  last = std::ranges::copy(own.subspan(position + erased), last).out;
  return Viewing(dtype(), {first, last},
                 std::make_shared<Slots>(std::move(tensors), first, last, std::move(reservation)));
}

absl::StatusOr<Value> Value::Owned() const {
  if (!is_tensor()) return *this;
  return tensor_.Owned();
}

}  // namespace onnxd
