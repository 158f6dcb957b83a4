#include "engine/kernels/gemm/packed_columns.h"

#include <cstring>

#include "engine/tensor/half.h"

namespace onnxd::simd {

// LoadPanelRow in tile-inl.h describes the layouts.
void UnpackColumn(const PackedB& b, int64_t column, float* out) {
  const int64_t width = PanelWidth();
  const int64_t lane = column % width;
  const float* panel = b.data + column / width * b.panel_stride;
  if (b.format.type == WeightType::kFloat32) {
    for (int64_t k = 0; k < b.k; ++k) out[k] = panel[k * width + lane];
    return;
  }
  const bool is_float16 = b.format.type == WeightType::kFloat16;
  const int64_t place = is_float16 ? lane : lane % (width / 2) * 2 + lane / (width / 2);
  for (int64_t k = 0; k < b.k; ++k) {
    uint16_t bits = 0;
    std::memcpy(&bits, reinterpret_cast<const std::byte*>(panel) + (k * width + place) * 2, 2);
    out[k] = is_float16 ? Float16ToFloat(bits) : BFloat16ToFloat(bits);
  }
}

}  // namespace onnxd::simd
