// What the float32 GEMM's kernels share: the layout of a panel, and the epilogue of a tile. Include
// it after hwy/foreach_target.h.
#include <cstdint>

#include "engine/kernels/common/registers.h"
#include "engine/kernels/gemm/gemm.h"

#if defined(ONNXD_KERNELS_GEMM_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_GEMM_TILE_INL_H_
#undef ONNXD_KERNELS_GEMM_TILE_INL_H_
#else
#define ONNXD_KERNELS_GEMM_TILE_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/elementwise/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE::gemm {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
inline constexpr int64_t kLanes = hn::MaxLanes(D());
inline constexpr int64_t kWidth = 2 * kLanes;

// Whether one instruction converts a vector of float16. Other targets never pack that type,
// since Highway's emulation is slow and loses infinities.
inline constexpr bool kHasFloat16 = HWY_TARGET <= HWY_AVX2 || HWY_ARCH_ARM_A64;

constexpr int64_t RowFloats(WeightType type) {
  return type == WeightType::kFloat32 ? kWidth : kLanes;
}

// Reads one row of a panel, as two vectors. float16 is stored in the order of the columns. bfloat16
// has the left vector in the low halves of 32-bit words and the right one in the high halves, so
// that each takes one instruction to upcast.
template <WeightType kType>
HWY_INLINE void LoadPanelRow(const float* row, V& left, V& right) {
  const D d;
  if constexpr (kType == WeightType::kFloat32) {
    left = hn::LoadU(d, row);
    right = hn::LoadU(d, row + kLanes);
  } else if constexpr (kType == WeightType::kBFloat16) {
    const hn::RebindToUnsigned<D> words;
    const auto both = hn::BitCast(words, hn::LoadU(d, row));
    left = hn::BitCast(d, hn::ShiftLeft<16>(both));
    right = hn::BitCast(d, hn::And(both, hn::Set(words, 0xFFFF0000U)));
  } else {
    const hn::Rebind<hwy::float16_t, D> halves;
    const auto* from = reinterpret_cast<const hwy::float16_t*>(row);
    left = hn::PromoteTo(d, hn::LoadU(halves, from));
    right = hn::PromoteTo(d, hn::LoadU(halves, from + kLanes));
  }
}

// The inverse of LoadPanelRow, for values that the type holds exactly.
template <WeightType kType>
HWY_INLINE void StorePanelRow(V left, V right, float* row) {
  const D d;
  if constexpr (kType == WeightType::kFloat32) {
    hn::StoreU(left, d, row);
    hn::StoreU(right, d, row + kLanes);
  } else if constexpr (kType == WeightType::kBFloat16) {
    const auto low = hn::ShiftRight<16>(hn::BitCast(hn::RebindToUnsigned<D>(), left));
    hn::StoreU(hn::Or(hn::BitCast(d, low), right), d, row);
  } else {
    const hn::Rebind<hwy::float16_t, D> halves;
    auto* to = reinterpret_cast<hwy::float16_t*>(row);
    hn::StoreU(hn::DemoteTo(halves, left), halves, to);
    hn::StoreU(hn::DemoteTo(halves, right), halves, to + kLanes);
  }
}

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
// Each lane of `a` and `b` holds two bfloat16 values. Adds their two products to `sum`. The CPU
// must have AVX512-BF16; assembly spares the build a Highway target for it.
HWY_INLINE V AddPairProducts(V a, V b, V sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}
#else
// No weights are packed in pairs on these targets.
HWY_INLINE V AddPairProducts(V /*a*/, V /*b*/, V sum) { return sum; }
#endif

template <int kRows, int kVectors, typename Function>
HWY_INLINE void ForEach(V (&sums)[kRows][kVectors], Function function) {
  ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) function(sums[r][v], r, v);
  }
}

inline constexpr float kZeros[4 * kWidth] = {};

// Where a tile goes. The epilogue's bias and residual start at the tile too.
struct TileOutput {
  explicit TileOutput(const GemmArgs& args)
      : c(args.c),
        c_stride(args.c_stride),
        epilogue(args.epilogue),
        low(epilogue.activation.low()),
        high(epilogue.activation.high()) {}

  void Advance(int64_t rows, int64_t columns) {
    c += rows * c_stride + columns;
    if (epilogue.bias != nullptr) epilogue.bias += columns;
    if (epilogue.residual != nullptr)
      epilogue.residual += rows * epilogue.residual_stride + columns;
  }

  // If true, the kernel starts its sums from the bias, and otherwise from zero. Every kernel then
  // adds the terms in the order of K, so the choice of kernel changes no result.
  bool StartsFromBias() const { return epilogue.bias != nullptr && epilogue.alpha == 1; }

  float* c;
  int64_t c_stride;
  Epilogue epilogue;
  float low;
  float high;
};

// Applies the epilogue, except for an activation that needs a sweep, and stores the tile.
template <int kRows, int kVectors>
HWY_INLINE void Finish(V (&sums)[kRows][kVectors], const TileOutput& out) {
  const D d;
  const Epilogue& epilogue = out.epilogue;
  if (epilogue.alpha != 1) {
    const V alpha = hn::Set(d, epilogue.alpha);
    const float* bias = epilogue.bias != nullptr ? epilogue.bias : kZeros;
    ForEach(sums, [&](V& sum, int, int v)
                      HWY_ATTR { sum = hn::MulAdd(sum, alpha, hn::LoadU(d, bias + v * kLanes)); });
  }
  if (epilogue.residual != nullptr) {
    ForEach(sums, [&](V& sum, int r, int v) HWY_ATTR {
      sum =
          hn::Add(sum, hn::LoadU(d, epilogue.residual + r * epilogue.residual_stride + v * kLanes));
    });
  }
  if (epilogue.activation.is_clamp()) {
    const V low = hn::Set(d, out.low);
    ForEach(sums, [&](V& sum, int, int) HWY_ATTR { sum = AtLeast(sum, low); });
    if (epilogue.activation.kind == ActivationKind::kClip) {
      const V high = hn::Set(d, out.high);
      ForEach(sums, [&](V& sum, int, int) HWY_ATTR { sum = AtMost(sum, high); });
    }
  }
  ForEach(sums, [d, c = out.c, stride = out.c_stride](V& sum, int r, int v)
                    HWY_ATTR { hn::StoreU(sum, d, c + r * stride + v * kLanes); });
}

// Applies an activation that Finish leaves out, to a finished part of C.
HWY_INLINE void SweepActivation(const GemmArgs& args, int64_t row, int64_t rows, int64_t column,
                                int64_t columns) {
  if (!args.epilogue.activation.needs_sweep()) return;
  ActivateRows(args.epilogue.activation, args.c + row * args.c_stride + column, rows, columns,
               args.c_stride);
}

HWY_INLINE const float* RowOfA(const GemmArgs& args, int64_t row) {
  return args.a + (args.row_offsets != nullptr ? args.row_offsets[row] : row * args.a_stride);
}

}  // namespace onnxd::simd::HWY_NAMESPACE::gemm
HWY_AFTER_NAMESPACE();

#endif
