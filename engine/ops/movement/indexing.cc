#include "engine/ops/movement/indexing.h"

#include <algorithm>
#include <numeric>

#include "engine/base/memory.h"
#include "engine/tensor/element_width.h"

namespace onnxd {
namespace {

constexpr int64_t kGrain = 32768;

// Copies runs [begin, end) of the output, where a run is split.inner contiguous elements.
template <typename T>
void TakeRuns(const T* from, AxisSplit split, Dims positions, int64_t begin, int64_t end, T* to) {
  const int64_t count = std::ssize(positions);
  for (int64_t outer = begin / count; outer * count < end; ++outer) {
    const T* source = from + outer * split.size * split.inner;
    T* target = to + outer * count * split.inner;
    const int64_t first = std::max<int64_t>(begin - outer * count, 0);
    const int64_t last = std::min(end - outer * count, count);
    if (split.inner == 1) {
      for (int64_t i = first; i < last; ++i) target[i] = source[positions[i]];
      continue;
    }
    for (int64_t i = first; i < last; ++i) {
      std::copy_n(source + positions[i] * split.inner, split.inner, target + i * split.inner);
    }
  }
}

}  // namespace

absl::Status CheckElementIndices(const ValueInfo& data, const ValueInfo& indices, int64_t axis) {
  ASSIGN_OR_RETURN(const int indexed, ResolveAxis(axis, data.rank()));
  RETURN_IF_ERROR(CheckRank(indices, "indices", data.rank(), data.rank()));
  for (int i = 0; i < data.rank(); ++i) {
    if (i != indexed && IsKnown(data.dim(i)) && indices.dim(i) > data.dim(i)) {
      return Invalid("axis %d of the indices may have size %d at most, as in the data, but has %d",
                     i, data.dim(i), indices.dim(i));
    }
  }
  return absl::OkStatus();
}

ElementOffsets::ElementOffsets(Dims data, const Tensor& indices, int64_t axis)
    : indices_(indices),
      axis_(*ResolveAxis(axis, indices.rank())),
      size_(data[axis_]),
      strides_(Strides(data)),
      index_stride_(std::exchange(strides_[axis_], 0)) {}

template <typename Index>
absl::Status ElementOffsets::WriteFor(int64_t begin, int64_t end, int64_t* offsets) const {
  const Dims shape = indices_.shape();
  const int64_t last = indices_.rank() - 1;
  Shape place(shape.size());
  for (int64_t i = last, rest = begin; rest > 0; rest /= shape[i--]) place[i] = rest % shape[i];

  // Local copies, since the compiler must assume that a write to `offsets` may alias the members.
  const int64_t size = size_;
  const int64_t step = strides_[last];
  const int64_t index_stride = index_stride_;
  const auto* indices = indices_.data<Index>();
  while (begin < end) {
    int64_t start = std::inner_product(place.begin(), place.end(), strides_.begin(), int64_t{0});
    for (const int64_t stop = std::min(end, begin + shape[last] - place[last]); begin < stop;
         ++begin, start += step) {
      const int64_t index = indices[begin];
      const int64_t position = index < 0 ? index + size : index;
      if (static_cast<uint64_t>(position) >= static_cast<uint64_t>(size)) {
        return IndexOutOfRange(index, begin, axis_, size);
      }
      *offsets++ = start + position * index_stride;
    }
    place[last] = 0;
    for (int64_t i = last - 1; i >= 0 && ++place[i] == shape[i]; --i) place[i] = 0;
  }
  return absl::OkStatus();
}

absl::Status ElementOffsets::Write(int64_t begin, int64_t end, int64_t* offsets) const {
  return indices_.dtype() == DType::kInt32 ? WriteFor<int32_t>(begin, end, offsets)
                                           : WriteFor<int64_t>(begin, end, offsets);
}

absl::StatusOr<std::optional<Shape>> SlicesShape(const ValueInfo& data, const ValueInfo& indices,
                                                 int64_t batch_axes) {
  RETURN_IF_ERROR(CheckRank(data, "the data", 1));
  RETURN_IF_ERROR(CheckRank(indices, "indices", 1));
  if (const int most = std::min(data.rank(), indices.rank()) - 1;
      batch_axes < 0 || batch_axes > most) {
    return Invalid("attribute \"batch_dims\" must be from 0 to %d, but is %d", most, batch_axes);
  }
  for (int i = 0; i < batch_axes; ++i) {
    if (SurelyDiffer(data.dim(i), indices.dim(i))) {
      return Invalid("batch axis %d must be alike in data and indices, but has sizes %d and %d", i,
                     data.dim(i), indices.dim(i));
    }
  }
  const int64_t coordinates = indices.dim(-1);
  if (!IsKnown(coordinates)) return std::nullopt;
  if (coordinates > data.rank() - batch_axes) {
    return Invalid("the last axis of the indices may hold %d coordinates at most, but holds %d",
                   data.rank() - batch_axes, coordinates);
  }
  Shape shape(indices.shape.begin(), indices.shape.end() - 1);
  shape.insert(shape.end(), data.shape.begin() + batch_axes + coordinates, data.shape.end());
  return shape;
}

absl::StatusOr<int64_t> SliceNumbers(Dims data, const Tensor& indices, int batch_axes,
                                     int64_t* slices) {
  const int64_t coordinates = indices.dim(-1);
  const Dims sizes = data.subspan(batch_axes, coordinates);
  RETURN_IF_ERROR(ResolveIndices(indices, sizes, batch_axes, slices));
  const Dims positions = Dims(indices.shape()).first(indices.rank() - 1);
  const int64_t per_batch = ElementCount(positions.subspan(batch_axes));
  for (int64_t i = 0, count = ElementCount(positions); i < count; ++i) {
    int64_t slice = batch_axes == 0 ? 0 : i / per_batch;
    for (int64_t c = 0; c < coordinates; ++c)
      slice = slice * sizes[c] + slices[i * coordinates + c];
    slices[i] = slice;
  }
  return ElementCount(data.subspan(batch_axes + coordinates));
}

int64_t OffsetsBytes(const ValueInfo& indices) {
  // A slice needs an offset even if its index has no coordinates.
  Shape shape = indices.shape;
  if (!shape.empty()) shape.back() = std::max<int64_t>(shape.back(), 1);
  return ElementCount(shape) * int64_t{sizeof(int64_t)};
}

absl::Status TakeAlongAxis(const Tensor& from, AxisSplit split, Dims positions, Tensor& to,
                           Parallel& parallel) {
  if (to.size() == 0) return absl::OkStatus();
  RETURN_IF_ERROR(CheckCopiesFit(from, to.size()));
  const auto take = [&](int64_t begin, int64_t end, int /*worker*/) {
    VisitWidth(from.dtype(), [&]<typename T>() {
      TakeRuns(from.data<T>(), split, positions, begin, end, to.mutable_data<T>());
    });
  };
  parallel.ForRanges(to.size() / split.inner, CeilDiv(kGrain, split.inner), take);
  return absl::OkStatus();
}

}  // namespace onnxd
