#include "engine/kernels/movement/transpose.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "engine/base/memory.h"
#include "engine/tensor/element_width.h"
#include "engine/tensor/tensor.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/movement/transpose.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Interleaving works within 16 bytes, so a wider vector holds two squares side by side.
template <typename T>
using TileTag = hn::CappedTag<T, 32 / sizeof(T)>;
template <typename T>
constexpr int64_t kSide = 16 / sizeof(T);

// Reads a vector's worth of lines of kSide elements, and writes kSide lines of one vector.
template <typename T>
HWY_INLINE void TransposeTile(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr TileTag<T> d;
  constexpr hn::Full128<T> square;
  constexpr int64_t n = kSide<T>;
  hn::Vec<TileTag<T>> lines[n];
  for (int64_t i = 0; i < n; ++i) {
    const auto low = hn::LoadU(square, from + i * from_stride);
    if constexpr (hn::MaxLanes(d) == n) {
      lines[i] = low;
    } else {
      lines[i] = hn::Combine(d, hn::LoadU(square, from + (i + n) * from_stride), low);
    }
  }
  HWY_UNROLL(4)
  for (int64_t round = 1; round < n; round *= 2) {
    hn::Vec<TileTag<T>> next[n];
    for (int64_t i = 0; i < n / 2; ++i) {
      next[2 * i] = hn::InterleaveLower(d, lines[i], lines[i + n / 2]);
      next[2 * i + 1] = hn::InterleaveUpper(d, lines[i], lines[i + n / 2]);
    }
    for (int64_t i = 0; i < n; ++i) lines[i] = next[i];
  }
  for (int64_t i = 0; i < n; ++i) hn::StoreU(lines[i], d, to + i * to_stride);
}

// Each pass fills two tiles' worth of lines, which measures best over short and long strides. The
// last tiles overlap their neighbours, so there is no remainder.
template <typename T>
void TransposeTiles(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
                    int64_t columns) {
  constexpr int64_t kLanes = hn::MaxLanes(TileTag<T>());
  constexpr int64_t kBand = 2 * kSide<T>;
  for (int64_t top = 0; top < rows; top += kBand) {
    const int64_t bottom = std::min(top + kBand, rows);
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int64_t c = std::min(column, columns - kLanes);
      for (int64_t row = top; row < bottom; row += kSide<T>) {
        const int64_t r = std::min(row, rows - kSide<T>);
        TransposeTile(from + c * from_stride + r, from_stride, to + r * to_stride + c, to_stride);
      }
    }
  }
}

// Deinterleaves pixels of two or three channels into planes. Returns the number of pixels done.
template <typename T>
int64_t SplitChannels(const T* from, T* to, int64_t plane, int64_t channels, int64_t pixels) {
  constexpr TileTag<T> d;
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  for (hn::Vec<TileTag<T>> a, b, c; i + lanes <= pixels; i += lanes) {
    if (channels == 2) {
      hn::LoadInterleaved2(d, from + 2 * i, a, b);
    } else {
      hn::LoadInterleaved3(d, from + 3 * i, a, b, c);
      hn::StoreU(c, d, to + 2 * plane + i);
    }
    hn::StoreU(a, d, to + i);
    hn::StoreU(b, d, to + plane + i);
  }
  return i;
}

// Interleaves two to four planes into pixels. Returns the number of pixels done.
template <typename T>
int64_t JoinChannels(const T* from, int64_t plane, T* to, int64_t channels, int64_t pixels) {
  constexpr TileTag<T> d;
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  for (; i + lanes <= pixels; i += lanes) {
    const auto a = hn::LoadU(d, from + i);
    const auto b = hn::LoadU(d, from + plane + i);
    if (channels == 2) {
      hn::StoreInterleaved2(a, b, d, to + 2 * i);
    } else if (channels == 3) {
      hn::StoreInterleaved3(a, b, hn::LoadU(d, from + 2 * plane + i), d, to + 3 * i);
    } else {
      hn::StoreInterleaved4(a, b, hn::LoadU(d, from + 2 * plane + i),
                            hn::LoadU(d, from + 3 * plane + i), d, to + 4 * i);
    }
  }
  return i;
}

// to[r * to_stride + c] = from[c * from_stride + r]
template <typename T>
void TransposeAs(const void* source, int64_t from_stride, void* target, int64_t to_stride,
                 int64_t rows, int64_t columns) {
  const T* from = static_cast<const T*>(source);
  T* to = static_cast<T*>(target);
  constexpr int64_t kLanes = hn::MaxLanes(TileTag<T>());
  if (rows >= kSide<T> && columns >= kLanes) {
    return TransposeTiles(from, from_stride, to, to_stride, rows, columns);
  }
  int64_t first_row = 0;
  int64_t first_column = 0;
  if constexpr (sizeof(T) == 1 || sizeof(T) == 4) {
    if (rows == from_stride && rows >= 2 && rows <= 3) {
      first_column = SplitChannels(from, to, to_stride, rows, columns);
    } else if (columns == to_stride && columns >= 2 && columns <= 4) {
      first_row = JoinChannels(from, from_stride, to, columns, rows);
    }
  }
  for (int64_t r = first_row; r < rows; ++r) {
    HWY_UNROLL(1)
    for (int64_t c = first_column; c < columns; ++c) {
      to[r * to_stride + c] = from[c * from_stride + r];
    }
  }
}

void TransposeBlock(int64_t width, const void* from, int64_t from_stride, void* to,
                    int64_t to_stride, int64_t rows, int64_t columns) {
  const auto transpose = width == 4   ? TransposeAs<uint32_t>
                         : width == 1 ? TransposeAs<uint8_t>
                         : width == 2 ? TransposeAs<uint16_t>
                                      : TransposeAs<uint64_t>;
  transpose(from, from_stride, to, to_stride, rows, columns);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {
namespace {

HWY_EXPORT(TransposeBlock);

using Axis = StridedCopy::Axis;

// A block and its copy fit the L1 cache together.
constexpr int64_t kBlockBytes = 16384;
constexpr int64_t kTransposedSide = 64;
// Below this a second thread costs more than it saves.
constexpr int64_t kGrainBytes = 131072;

bool Transposes(const Axis& rows, const Axis& columns) {
  return rows.from == 1 && columns.from > 1 && columns.to == 1;
}

template <typename T>
void CopyBlock(const T* from, T* to, Axis rows, Axis columns) {
  for (int64_t r = 0; r < rows.size; ++r) {
    const T* source = from + r * rows.from;
    T* target = to + r * rows.to;
    if (columns.to == 1 && columns.from == 1 && columns.size > 4) {
      std::copy_n(source, columns.size, target);
    } else if (columns.to == 1 && columns.from == 0) {
      std::fill_n(target, columns.size, *source);
    } else {
      for (int64_t c = 0; c < columns.size; ++c) target[c * columns.to] = source[c * columns.from];
    }
  }
}

// The size of equal parts of `size`, none much above `most`, so that no part is tiny.
int64_t PartSize(int64_t size, int64_t most) {
  const int64_t part = CeilDiv(size, CeilDiv(size, std::max<int64_t>(most, 1)));
  return std::min(size, most >= kTransposedSide ? RoundUp(part, 16) : part);
}

}  // namespace

StridedCopy::StridedCopy(DType dtype, Dims shape, Dims from_strides, Dims to_strides)
    : dtype_(dtype), width_(ElementSize(dtype)), columns_{1, 1, 1} {
  if (ElementCount(shape) == 0) return;
  for (size_t i = 0; i < shape.size(); ++i) {
    const Axis axis{shape[i], from_strides[i], to_strides[i]};
    if (axis.size == 1) continue;
    if (!outer_.empty() && outer_.back().from == axis.from * axis.size &&
        outer_.back().to == axis.to * axis.size) {
      outer_.back() = {outer_.back().size * axis.size, axis.from, axis.to};
    } else {
      outer_.push_back(axis);
    }
  }
  if (!outer_.empty()) {
    columns_ = outer_.back();
    outer_.pop_back();
  }
  if (!outer_.empty()) {
    auto rows = std::ranges::find_if(outer_, [&](Axis axis) { return Transposes(axis, columns_); });
    if (rows == outer_.end()) --rows;
    rows_ = *rows;
    outer_.erase(rows);
  }
  const int64_t area = kBlockBytes / width_;
  const int64_t least_rows = Transposes(rows_, columns_) ? kTransposedSide : 1;
  block_columns_ = PartSize(columns_.size, area / std::min(rows_.size, least_rows));
  block_rows_ = PartSize(rows_.size, std::max(area / block_columns_, least_rows));
  blocks_ = CeilDiv(rows_.size, block_rows_) * CeilDiv(columns_.size, block_columns_);
  for (const Axis& axis : outer_) blocks_ *= axis.size;
}

StridedCopy StridedCopy::Transposing(DType dtype, Dims shape, Dims permutation) {
  const Shape strides = Strides(shape);
  Shape sizes;
  Shape from_strides;
  for (const int64_t axis : permutation) {
    sizes.push_back(shape[axis]);
    from_strides.push_back(strides[axis]);
  }
  return {dtype, sizes, from_strides};
}

StridedCopy StridedCopy::Broadcasting(DType dtype, Dims from, Dims to) {
  Shape strides = Strides(from);
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] == 1) strides[axis] = 0;
  }
  strides.insert(strides.begin(), to.size() - from.size(), 0);
  return {dtype, to, strides};
}

bool StridedCopy::is_one_run() const {
  return rows_.size == 1 && columns_.from == 1 && columns_.to == 1;
}

void StridedCopy::Run(const void* from, void* to, Parallel& parallel) const {
  if (blocks_ == 1 && is_one_run()) return CopyElements(dtype_, from, columns_.size, to);
  const int64_t grain = CeilDiv(kGrainBytes, block_rows_ * block_columns_ * width_);
  parallel.ForRanges(blocks_, grain, [&](int64_t begin, int64_t end, int /*worker*/) {
    RunBlocks(static_cast<const std::byte*>(from), static_cast<std::byte*>(to), begin, end);
  });
}

void StridedCopy::RunBlocks(const std::byte* from, std::byte* to, int64_t begin,
                            int64_t end) const {
  // A block has a multi-index, whose last two entries are its position within the plane.
  absl::InlinedVector<Axis, 8> wheels(outer_.begin(), outer_.end());
  for (const auto& [axis, step] : {std::pair(rows_, block_rows_), {columns_, block_columns_}}) {
    wheels.push_back({CeilDiv(axis.size, step), axis.from * step, axis.to * step});
  }
  const int last = static_cast<int>(wheels.size()) - 1;
  Shape index(wheels.size());
  int64_t source = 0;
  int64_t target = 0;
  for (int64_t i = last, rest = begin; rest > 0; rest /= wheels[i--].size) {
    index[i] = rest % wheels[i].size;
    source += index[i] * wheels[i].from;
    target += index[i] * wheels[i].to;
  }
  const bool transposes = Transposes(rows_, columns_) && width_ <= 8;
  for (int64_t block = begin; block < end; ++block) {
    Axis rows = rows_;
    Axis columns = columns_;
    rows.size = std::min(block_rows_, rows.size - index[last - 1] * block_rows_);
    columns.size = std::min(block_columns_, columns.size - index[last] * block_columns_);
    if (transposes) {
      HWY_DYNAMIC_DISPATCH(TransposeBlock)(width_, from + source * width_, columns.from,
                                           to + target * width_, rows.to, rows.size, columns.size);
    } else {
      VisitWidth(dtype_, [&]<typename T>() {
        CopyBlock(reinterpret_cast<const T*>(from) + source, reinterpret_cast<T*>(to) + target,
                  rows, columns);
      });
    }
    for (int i = last; i >= 0; --i) {
      source += wheels[i].from;
      target += wheels[i].to;
      if (++index[i] < wheels[i].size) break;
      source -= wheels[i].from * wheels[i].size;
      target -= wheels[i].to * wheels[i].size;
      index[i] = 0;
    }
  }
}

}  // namespace onnxd::simd
#endif
