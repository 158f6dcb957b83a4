#include "engine/ops/control/stacker.h"

#include "engine/base/work_meter.h"

namespace onnxd {

absl::StatusOr<Shape> WithNewAxis(Dims shape, int64_t axis, int64_t size) {
  ASSIGN_OR_RETURN(const int position, ResolveAxis(axis, std::ssize(shape) + 1));
  Shape longer(shape.begin(), shape.end());
  longer.insert(longer.begin() + position, size);
  return longer;
}

absl::StatusOr<Tensor> JoinTensors(std::span<const Tensor> items, int64_t axis, bool new_axis,
                                   const RunContext& run) {
  if (items.empty()) return Invalid("there must be a tensor to join, but the sequence is empty");
  const Tensor& first = items[0];
  ASSIGN_OR_RETURN(const int position, ResolveAxis(axis, first.rank() + (new_axis ? 1 : 0)));
  int64_t total = 0;
  for (const Tensor& item : items) {
    bool fits = item.dtype() == first.dtype() && item.rank() == first.rank();
    for (int i = 0; fits && i < first.rank(); ++i) {
      fits = item.dim(i) == first.dim(i) || (i == position && !new_axis);
    }
    if (!fits) {
      return Invalid("%s and %s cannot be joined on axis %d", first.TypeString(), item.TypeString(),
                     axis);
    }
    total = AddSizes(total, new_axis ? 1 : item.dim(position));
  }
  Shape shape = first.shape();
  if (new_axis) shape.insert(shape.begin() + position, 0);
  shape[position] = total;
  ASSIGN_OR_RETURN(Tensor joined, Tensor::Allocate(first.dtype(), shape));
  if (joined.size() == 0) return joined;

  // Items may share their strings, so the copies can be far larger than what the run holds.
  WorkMeter meter(run.parallel());
  int64_t characters = 0;
  std::vector<const Tensor*> filled;
  for (const Tensor& item : items) {
    if (item.size() > 0) filled.push_back(&item);
    if (item.dtype() != DType::kString) continue;
    if (meter.ShouldStop(item.size())) return run.CheckInterrupt();
    characters = AddSizes(characters, item.CharacterBytes());
  }
  ASSIGN_OR_RETURN(Reservation while_copying, Reservation::Make(characters));

  const int64_t outer = SplitAt(shape, position).outer;
  const int64_t width = ElementSize(first.dtype());
  std::byte* to = joined.mutable_data();
  for (int64_t block = 0; block < outer; ++block) {
    for (const Tensor* item : filled) {
      const int64_t count = item->size() / outer;
      CopyElements(item->dtype(), item->data() + block * count * width, count, to);
      to += count * width;
      if (meter.ShouldStop(count)) return run.CheckInterrupt();
    }
  }
  while_copying = Reservation();
  RETURN_IF_ERROR(joined.ReserveCharacters());
  return joined;
}

absl::StatusOr<Tensor> CutTensor(const Tensor& whole, int axis, int64_t start, Dims shape) {
  const auto [outer, size, inner] = SplitAt(whole.shape(), axis);
  if (outer == 1) return whole.View(shape, start * inner);
  ASSIGN_OR_RETURN(Tensor part, Tensor::Allocate(whole.dtype(), shape));
  const int64_t width = ElementSize(whole.dtype());
  for (int64_t block = 0; part.size() > 0 && block < outer; ++block) {
    const int64_t count = part.size() / outer;
    CopyElements(whole.dtype(), whole.data() + (block * size + start) * inner * width, count,
                 part.mutable_data() + block * count * width);
  }
  RETURN_IF_ERROR(part.ReserveCharacters());
  return part;
}

absl::Status Stacker::Add(const Value& item) {
  if (!item.is_tensor()) return Invalid("a scan output must be a tensor");
  // A loop that never ends must hit the memory budget even if its items are tiny.
  constexpr int64_t kBytesPerItem = 512;
  if (const int64_t bytes = std::ssize(items_) * kBytesPerItem; bytes > bookkeeping_.bytes()) {
    ASSIGN_OR_RETURN(bookkeeping_, Reservation::Make(2 * bytes));
  }
  items_.push_back(item.tensor());
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Stacker::Stack(int64_t axis, const ValueInfo& item,
                                      const RunContext& run) const {
  if (!items_.empty()) return JoinTensors(items_, axis, true, run);
  ASSIGN_OR_RETURN(Shape shape, WithNewAxis(item.shape, item.has_rank ? axis : 0, 0));
  for (int64_t& size : shape) size = std::max<int64_t>(size, 0);
  return Tensor::Allocate(item.dtype, shape);
}

}  // namespace onnxd
