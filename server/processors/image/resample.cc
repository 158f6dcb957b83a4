#include "server/processors/image/resample.h"

#include <algorithm>
#include <cstring>

#include "engine/base/status.h"
#include "engine/kernels/image/blend_rows.h"

namespace onnxd {
namespace {

constexpr int64_t kChannels = 3;

// A rectangle of RGB pixels. `memory` is empty if they are borrowed.
struct Pixels {
  Buffer memory;
  const uint8_t* first = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;
};

absl::StatusOr<Pixels> AllocatePixels(int64_t rows, int64_t columns) {
  ASSIGN_OR_RETURN(const Buffer memory, Buffer::Allocate(rows * columns * kChannels));
  return Pixels{memory, memory.data<uint8_t>(), rows, columns, columns * kChannels};
}

absl::StatusOr<Pixels> ResizeHeight(const Pixels& in, const FilterTaps& taps,
                                    const RunControl& control) {
  ASSIGN_OR_RETURN(Pixels out, AllocatePixels(taps.outputs(), in.columns));
  for (int64_t row = 0; row < out.rows; ++row) {
    RETURN_IF_ERROR(control.Check());
    simd::BlendRows(in.first + taps.first(row) * in.stride, in.stride, taps.weights(row),
                    out.stride, out.memory.data<uint8_t>() + row * out.stride);
  }
  return out;
}

// ResizeWidth transposes a band of rows at a time, so that it too can blend whole vectors. There a
// pixel takes 4 bytes, which is one load and one store, and a column takes one cache line.
constexpr int64_t kBandRows = 16;
constexpr int64_t kCellBytes = 4;

void TransposeBand(const Pixels& in, int64_t top, int64_t rows, uint8_t* cells) {
  const int64_t stride = in.stride;
  const uint8_t* column = in.first + top * stride;
  // The fourth byte is the next pixel's first, which the last column lacks.
  for (int64_t left = in.columns; left > 1; --left, column += kChannels) {
    for (int64_t row = 0; row < rows; ++row, cells += kCellBytes)
      std::memcpy(cells, column + row * stride, kCellBytes);
  }
  for (int64_t row = 0; row < rows; ++row, cells += kCellBytes) {
    std::memcpy(cells, column + row * stride, kChannels);
    cells[kChannels] = 0;
  }
}

absl::StatusOr<Pixels> ResizeWidth(const Pixels& in, const FilterTaps& taps,
                                   const RunControl& control) {
  ASSIGN_OR_RETURN(Pixels out, AllocatePixels(in.rows, taps.outputs()));
  ASSIGN_OR_RETURN(const Buffer band,
                   Buffer::Allocate(std::min(in.rows, kBandRows) * in.columns * kCellBytes));
  const int64_t out_stride = out.stride;
  for (int64_t top = 0; top < in.rows; top += kBandRows) {
    const int64_t rows = std::min(kBandRows, in.rows - top);
    const int64_t column_bytes = rows * kCellBytes;
    TransposeBand(in, top, rows, band.data<uint8_t>());
    for (int64_t column = 0; column < out.columns; ++column) {
      if (column % 1024 == 0) RETURN_IF_ERROR(control.Check());
      uint8_t blended[kBandRows * kCellBytes];
      simd::BlendRows(band.data<uint8_t>() + taps.first(column) * column_bytes, column_bytes,
                      taps.weights(column), column_bytes, blended);
      uint8_t* const to = out.memory.data<uint8_t>() + top * out_stride + column * kChannels;
      for (int64_t row = 0; row < rows; ++row)
        std::memcpy(to + row * out_stride, blended + row * kCellBytes, kChannels);
    }
  }
  return out;
}

// Each pass rounds to 8 bits, so their order shows in the result. This is the order of Pillow 13.
bool ResizesYFirst(AxisResize x, AxisResize y) {
  return y.from > y.to && y.from - y.to > 2 * (x.from - x.to);
}

}  // namespace

absl::StatusOr<ResampledImage> Resample(const Tensor& stored, Orientation orientation, AxisResize x,
                                        AxisResize y, ResampleFilter filter,
                                        const RunControl& control) {
  ASSIGN_OR_RETURN(const FilterTaps x_taps,
                   FilterTaps::Make(filter, x, orientation.mirror_x, control));
  ASSIGN_OR_RETURN(const FilterTaps y_taps,
                   FilterTaps::Make(filter, y, orientation.mirror_y, control));
  const FilterTaps& across = orientation.transpose ? y_taps : x_taps;
  const FilterTaps& down = orientation.transpose ? x_taps : y_taps;

  const int64_t stride = stored.dim(1) * kChannels;
  Pixels pixels = {.first = stored.data<uint8_t>() + down.source_begin() * stride +
                            across.source_begin() * kChannels,
                   .rows = down.source_size(),
                   .columns = across.source_size(),
                   .stride = stride};
  if (ResizesYFirst(x, y) != orientation.transpose) {
    ASSIGN_OR_RETURN(pixels, ResizeHeight(pixels, down, control));
    ASSIGN_OR_RETURN(pixels, ResizeWidth(pixels, across, control));
  } else {
    ASSIGN_OR_RETURN(pixels, ResizeWidth(pixels, across, control));
    ASSIGN_OR_RETURN(pixels, ResizeHeight(pixels, down, control));
  }
  return orientation.transpose ? ResampledImage{pixels.memory, pixels.stride, kChannels}
                               : ResampledImage{pixels.memory, kChannels, pixels.stride};
}

}  // namespace onnxd
