// The larger tile interpolates at 0, ±5/8, ±3/2 and infinity, which halves the rounding error of
// the usual 0, ±1, ±2. The smaller one interpolates at 0, ±1 and infinity.
#include "engine/kernels/conv/winograd_transforms.h"

#include <algorithm>

#include "engine/kernels/gemm/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/conv/winograd_transforms.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "engine/kernels/common/registers.h"
#include "engine/kernels/conv/winograd_lines-inl.h"
#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace winograd_lines;

constexpr int kVectors = kWinogradChannels / kLanes;

// Prefetch distance. Each position is a memory stream, and there are too many for the hardware
// prefetcher.
constexpr int64_t kFetchAhead = 2 * kWinogradChannels;

template <int kSize>
void InputTile(const float* const* pixels, int64_t channels, float* transformed, int64_t stride) {
  const D d;
  for (int64_t next = 0; next < channels; next += kWinogradChannels) {
    // The last step may recompute some channels.
    const int64_t c = std::min(next, channels - kWinogradChannels);
    V half_done[kSize][kSize][kVectors];
    ONNXD_ROLLED for (int x = 0; x < kSize; ++x) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        V line[kSize];
        ONNXD_UNROLLED for (int y = 0; y < kSize; ++y) {
          line[y] = hn::LoadU(d, pixels[y * kSize + x] + c + v * kLanes);
          // Prefetch for the next tile.
          if (v == 0)
            __builtin_prefetch(pixels[y * kSize + x] + c + (kSize == 4 ? 2 : 4) * channels);
        }
        InputLine(line);
        ONNXD_UNROLLED for (int y = 0; y < kSize; ++y) half_done[y][x][v] = line[y];
      }
    }
    ONNXD_ROLLED for (int y = 0; y < kSize; ++y) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        V line[kSize];
        ONNXD_UNROLLED for (int x = 0; x < kSize; ++x) line[x] = half_done[y][x][v];
        InputLine(line);
        ONNXD_UNROLLED for (int x = 0; x < kSize; ++x) {
          float* to = transformed + (y * kSize + x) * stride + c + v * kLanes;
          if (v == 0) __builtin_prefetch(to + kFetchAhead);
          hn::StoreU(line[x], d, to);
        }
      }
    }
  }
}

template <int kSize>
void OutputTileOf(const float* transformed, int64_t stride, const OutputTile& shared) {
  constexpr int kTile = kSize == 6 ? 4 : 2;
  const OutputTile tile = shared;  // A copy that no store can alias.
  const D d;
  const V low = hn::Set(d, tile.activation.low());
  const V high = hn::Set(d, tile.activation.high());
  for (int64_t next = 0; next < tile.channels; next += kWinogradChannels) {
    const int64_t c = std::min(next, tile.channels - kWinogradChannels);
    V half_done[kTile][kSize][kVectors];
    ONNXD_ROLLED for (int x = 0; x < kSize; ++x) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        V line[kSize];
        ONNXD_UNROLLED for (int y = 0; y < kSize; ++y) {
          const float* from = transformed + (y * kSize + x) * stride + c + v * kLanes;
          if (v == 0) __builtin_prefetch(from + kFetchAhead);
          line[y] = hn::LoadU(d, from);
        }
        OutputLine(line);
        ONNXD_UNROLLED for (int y = 0; y < kTile; ++y) half_done[y][x][v] = line[y];
      }
    }
    ONNXD_ROLLED for (int64_t y = 0; y < tile.height; ++y) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        V line[kSize];
        ONNXD_UNROLLED for (int x = 0; x < kSize; ++x) line[x] = half_done[y][x][v];
        OutputLine(line);
        const V bias = tile.bias ? hn::LoadU(d, tile.bias + c + v * kLanes) : hn::Zero(d);
        ONNXD_UNROLLED for (int x = 0; x < kTile; ++x) {
          if (x >= tile.width) break;
          const int64_t at = y * tile.line_stride + x * tile.pixel_stride + c + v * kLanes;
          V value = hn::Add(line[x], bias);
          const int64_t in_next_tile = at + kTile * tile.pixel_stride;
          if (tile.residual != nullptr) {
            if (v == 0) __builtin_prefetch(tile.residual + in_next_tile);
            value = hn::Add(value, hn::LoadU(d, tile.residual + at));
          }
          if (v == 0) __builtin_prefetch(tile.out + in_next_tile);
          hn::StoreU(Between(value, low, high), d, tile.out + at);
        }
      }
    }
  }
  for (int64_t y = 0; y < tile.height && tile.activation.needs_sweep(); ++y) {
    ActivateRows(tile.activation, tile.out + y * tile.line_stride, tile.width, tile.channels,
                 tile.pixel_stride);
  }
}

template <int kSize>
void WeightPanel(const float* panel, int64_t inputs, float* transformed, int64_t stride) {
  const D d;
  const int64_t width = PanelWidth();
  for (int64_t input = 0; input < inputs; ++input, panel += 9 * width, transformed += width) {
    for (int64_t i = 0; i < width; i += kLanes) {
      V half_done[3][kSize];
      ONNXD_UNROLLED for (int x = 0; x < 3; ++x) {
        for (int y = 0; y < 3; ++y) half_done[x][y] = hn::LoadU(d, panel + (y * 3 + x) * width + i);
        WeightLine(half_done[x]);
      }
      ONNXD_ROLLED for (int y = 0; y < kSize; ++y) {
        V line[kSize] = {half_done[0][y], half_done[1][y], half_done[2][y]};
        WeightLine(line);
        ONNXD_UNROLLED for (int x = 0; x < kSize; ++x) {
          hn::StoreU(line[x], d, transformed + (y * kSize + x) * stride + i);
        }
      }
    }
  }
}

void InputOnTarget(int size, const float* const* pixels, int64_t channels, float* transformed,
                   int64_t stride) {
  (size == 6   ? InputTile<6>
   : size == 5 ? InputTile<5>
               : InputTile<4>)(pixels, channels, transformed, stride);
}

void OutputOnTarget(int size, const float* transformed, int64_t stride, const OutputTile& output) {
  (size == 6   ? OutputTileOf<6>
   : size == 5 ? OutputTileOf<5>
               : OutputTileOf<4>)(transformed, stride, output);
}

void WeightsOnTarget(int size, const float* panel, int64_t inputs, float* transformed,
                     int64_t stride) {
  (size == 6   ? WeightPanel<6>
   : size == 5 ? WeightPanel<5>
               : WeightPanel<4>)(panel, inputs, transformed, stride);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(InputOnTarget);
HWY_EXPORT(OutputOnTarget);
HWY_EXPORT(WeightsOnTarget);

void TransformInput(int size, const float* const* pixels, int64_t channels, float* transformed,
                    int64_t position_stride) {
  HWY_DYNAMIC_DISPATCH(InputOnTarget)(size, pixels, channels, transformed, position_stride);
}

void TransformOutput(int size, const float* transformed, int64_t position_stride,
                     const OutputTile& output) {
  HWY_DYNAMIC_DISPATCH(OutputOnTarget)(size, transformed, position_stride, output);
}

void TransformWeights(int size, const float* panel, int64_t inputs, float* transformed,
                      int64_t position_stride) {
  HWY_DYNAMIC_DISPATCH(WeightsOnTarget)(size, panel, inputs, transformed, position_stride);
}

}  // namespace onnxd::simd
#endif
