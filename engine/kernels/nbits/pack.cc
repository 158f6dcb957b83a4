// Lays block-quantized weights out in panels.
#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "engine/base/status.h"
#include "engine/kernels/gemm/packing.h"
#include "engine/kernels/nbits/nbits.h"
#include "engine/weights/packing_scope.h"

namespace onnxd::simd {
namespace {

constexpr int64_t kMaxPanelWidth = 32;

int64_t RowBytes(WeightType type) { return WeightFormat{type}.RowFloats() * sizeof(float); }

WeightType NarrowestType(const float* parameters, const NBitsShape& shape) {
  const std::span all(parameters, shape.columns * shape.blocks());
  return ChooseFormat(all, shape.columns * shape.k, PackingScope::Threads()).type;
}

float ZeroPoint(const NBitsMatrix& matrix, int64_t column, int64_t block) {
  const int64_t blocks = matrix.shape.blocks();
  if (matrix.float_zeros != nullptr) return matrix.float_zeros[column * blocks + block];
  const int bits = matrix.shape.bits;
  const uint8_t* zeros = matrix.packed_zeros + column * CeilDiv(blocks * bits, 8);
  return static_cast<float>(zeros[block * bits / 8] >> (block * bits % 8) & ((1 << bits) - 1));
}

// Columns past the last one get zeros throughout.
void PackPanel(const NBitsMatrix& matrix, const PackedNBits& layout, int64_t panel, std::byte* to) {
  const int64_t width = PanelWidth();
  const int64_t first = panel * width;
  const int64_t columns = std::min(width, layout.columns - first);
  const int64_t blocks = layout.blocks();
  const int64_t words = layout.block_size * layout.bits / 32;
  if (columns < width) std::memset(to, 0, layout.panel_bytes);
  std::array<float, kMaxPanelWidth> scales = {};
  std::array<float, kMaxPanelWidth> zeros = {};
  for (int64_t block = 0; block < blocks; ++block, to += layout.block_bytes) {
    for (int64_t n = 0; n < columns; ++n) {
      const int64_t index = (first + n) * blocks + block;
      scales[n] = matrix.scales[index];
      if (layout.has_zeros) zeros[n] = ZeroPoint(matrix, first + n, block);
      const uint8_t* codes = matrix.codes + 4 * words * index;
      std::byte* column = to + layout.codes_offset + 4 * n;
      for (int64_t word = 0; word < words; ++word) {
        std::memcpy(column + 4 * width * word, codes + 4 * word, 4);
      }
    }
    StorePanelRows(scales.data(), 0, 1, layout.scale_type, reinterpret_cast<float*>(to));
    if (!layout.has_zeros) continue;
    StorePanelRows(zeros.data(), 0, 1, layout.zero_type,
                   reinterpret_cast<float*>(to + layout.zeros_offset));
  }
}

}  // namespace

absl::StatusOr<PackedNBits> PackedNBits::Pack(const NBitsMatrix& matrix) {
  PackedNBits packed = {matrix.shape};
  packed.scale_type = NarrowestType(matrix.scales, packed);
  packed.has_zeros = matrix.packed_zeros != nullptr || matrix.float_zeros != nullptr;
  // bfloat16 holds every whole number up to 256.
  packed.zero_type = matrix.float_zeros != nullptr ? NarrowestType(matrix.float_zeros, packed)
                                                   : WeightType::kBFloat16;
  packed.zeros_offset = RowBytes(packed.scale_type);
  packed.codes_offset = packed.zeros_offset + (packed.has_zeros ? RowBytes(packed.zero_type) : 0);
  packed.block_bytes = packed.codes_offset + PanelWidth() * packed.block_size * packed.bits / 8;
  packed.panel_bytes = packed.blocks() * packed.block_bytes;

  const int64_t panels = CeilDiv(packed.columns, PanelWidth());
  ASSIGN_OR_RETURN(const Buffer buffer, Buffer::Allocate(panels * packed.panel_bytes));
  const auto pack = [&](int64_t begin, int64_t end, int) {
    for (int64_t panel = begin; panel < end; ++panel) {
      PackPanel(matrix, packed, panel, buffer.data() + panel * packed.panel_bytes);
    }
  };
  PackingScope::Threads().ForRanges(panels, CeilDiv(32 << 10, packed.panel_bytes), pack);
  RETURN_IF_ERROR(PackingScope::CheckInterrupt());
  packed.memory = ShareWeights(buffer);
  return packed;
}

}  // namespace onnxd::simd
