#include "engine/ops/matmul/dequantizing_matmul.h"

#include <algorithm>
#include <array>
#include <functional>

#include "engine/base/work_meter.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/int8/quantize.h"
#include "engine/kernels/ml/matrix_vector.h"

namespace onnxd {
namespace {

// One thread's dequantized channels, and the same packed for the GEMM.
struct Scratch {
  Scratch(int64_t k, std::byte* memory)
      : layout(memory),
        channels(layout.Take<float>(simd::PanelWidth() * k)),
        panel(layout.Take<float>(simd::PackedSize(k, simd::PanelWidth()))) {}

  simd::ScratchLayout layout;
  float* channels;
  float* panel;
};

float ZeroPoint(const QuantizedChannel& channel, int64_t block) {
  if (channel.float_zeros != nullptr) return channel.float_zeros[block];
  if (channel.packed_zeros == nullptr) return static_cast<float>(1 << (channel.bits - 1));
  return PackedValue(channel.packed_zeros, channel.first_packed_zero + block, channel.bits);
}

}  // namespace

void QuantizedChannel::Dequantize(int64_t k, float* out) const {
  // The SIMD kernel takes whole, consecutive blocks.
  const int64_t simd_blocks = block_of == nullptr && block_size % 16 == 0 ? k / block_size : 0;
  std::array<float, 64> zeros;
  for (int64_t first = 0; first < simd_blocks; first += std::ssize(zeros)) {
    const int64_t count = std::min<int64_t>(std::ssize(zeros), simd_blocks - first);
    for (int64_t i = 0; i < count; ++i) zeros[i] = ZeroPoint(*this, first + i);
    simd::DequantizeBlocks(values + first * block_size * bits / 8, bits, count, block_size,
                           scales + first, zeros.data(), out + first * block_size);
  }
  for (int64_t i = simd_blocks * block_size; i < k; ++i) {
    const int64_t block = block_of != nullptr ? block_of[i] : i / block_size;
    const float value = PackedValue(values, i, bits);
    out[i] = (value - ZeroPoint(*this, block)) * scales[block];
  }
}

int64_t DequantizingMatMul::ScratchBytes(int workers) const {
  return MultiplySizes(Scratch(k, nullptr).layout.bytes(), workers);
}

void DequantizingMatMul::Run(const float* a, int64_t rows, Weights weights, const float* bias,
                             float* c, std::byte* scratch, Parallel& parallel) const {
  if (rows == 0) return;
  // Packing a panel is not worthwhile for three rows or fewer, which use dot products instead.
  const bool packs = rows > 3;
  const int64_t width = packs ? simd::PanelWidth() : 4;
  const int64_t panel_work = rows * k * width;
  const auto multiply = [&](int64_t begin, int64_t end, int worker) {
    const Scratch own(k, scratch + worker * ScratchBytes(1));
    WorkMeter meter(parallel);
    for (int64_t panel = begin; panel < end && !meter.ShouldStop(panel_work); ++panel) {
      const int64_t first = panel * width;
      const int64_t count = std::min(width, n - first);
      const float* own_bias = bias != nullptr ? bias + first : nullptr;
      for (int64_t i = 0; i < count; ++i) weights(first + i, own.channels + i * k);
      if (packs) {
        const simd::PackedB b = simd::PackB({own.channels, k, count, 1, k}, own.panel);
        simd::Gemm({rows, a, k, b, c + first, n, {.bias = own_bias}});
        continue;
      }
      for (int64_t row = 0; row < rows; ++row) {
        float* sums = c + row * n + first;
        simd::DotWithRows(a + row * k, own.channels, count, k, sums);
        if (bias != nullptr) std::transform(sums, sums + count, own_bias, sums, std::plus());
      }
    }
  };
  parallel.ForRanges(CeilDiv(n, width), CeilDiv(1 << 16, panel_work), multiply);
}

}  // namespace onnxd
