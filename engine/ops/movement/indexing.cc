#include "engine/ops/movement/indexing.h"

#include <algorithm>

#include "engine/base/memory.h"
#include "engine/tensor/element_width.h"

namespace onnxd {
namespace {

constexpr int64_t kGrain = 32768;

// Takes the runs [begin, end) of the output.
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

absl::Status ElementOffsets(Dims data, const Tensor& indices, int64_t axis, int64_t* offsets) {
  const int last = indices.rank() - 1;
  const int indexed = *ResolveAxis(axis, indices.rank());
  RETURN_IF_ERROR(ResolveIndices(indices, data.subspan(indexed, 1), indexed, offsets));
  Shape strides = Strides(data);
  const int64_t index_stride = std::exchange(strides[indexed], 0);
  const int64_t length = indices.dim(last);
  for (int64_t line = 0; line * length < indices.size(); ++line) {
    int64_t start = 0;
    for (int64_t i = last - 1, rest = line; i >= 0; rest /= indices.shape()[i--]) {
      start += rest % indices.shape()[i] * strides[i];
    }
    int64_t* offset = offsets + line * length;
    const int64_t step = strides[last];
    for (int64_t i = 0; i < length; ++i) offset[i] = start + i * step + offset[i] * index_stride;
  }
  return absl::OkStatus();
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
  // Slices that have no coordinates have offsets all the same.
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
