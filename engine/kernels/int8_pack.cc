// Cuts B into quads, and pairs those that cannot saturate together. See int8_gemm.h.
#include <algorithm>
#include <cstring>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8_pack.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "engine/kernels/int8_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

int64_t BytePanelWidth() { return kPanelWidth; }

// Four rows of a panel, each column's four weights side by side.
struct Quad {
  static Quad Read(const ByteMatrix& b, int64_t row, int64_t column) {
    const int64_t rows = std::min<int64_t>(4, b.depth - row);
    const int64_t columns = std::min(kPanelWidth, b.columns - column);
    const uint8_t* from = b.data + row * b.depth_stride + column * b.column_stride;
    const uint8_t flip = b.is_signed ? 0 : 0x80;
    HWY_ALIGN uint8_t bytes[kQuadBytes];
    std::memset(bytes, flip, kQuadBytes);
    if (rows == 4 && b.depth_stride == 1) {
      for (int64_t n = 0; n < columns; ++n)
        std::memcpy(bytes + 4 * n, from + n * b.column_stride, 4);
    } else if (rows == 4 && columns == kPanelWidth && b.column_stride == 1) {
      const hn::CappedTag<uint8_t, kPanelWidth> d;
      const auto line = [&](int k) HWY_ATTR { return hn::LoadU(d, from + k * b.depth_stride); };
      hn::StoreInterleaved4(line(0), line(1), line(2), line(3), d, bytes);
    } else {
      for (int64_t k = 0; k < rows; ++k) {
        for (int64_t n = 0; n < columns; ++n) {
          bytes[4 * n + k] = from[k * b.depth_stride + n * b.column_stride];
        }
      }
    }
    const auto half = [&](int v) HWY_ATTR {
      return hn::BitCast(
          kWeights, hn::Xor(hn::Load(kBytes, bytes + v * kVectorBytes), hn::Set(kBytes, flip)));
    };
    return {{half(0), half(1)}, static_cast<uint32_t>(row)};
  }

  // For each 16-bit lane, the sum of its positive weights in one byte and that of its negative ones
  // in the other, without sign and saturated.
  Bytes Load(int v) const {
    const Weights zero = hn::Zero(kWeights);
    const Bytes positive = hn::BitCast(kBytes, hn::Max(weights[v], zero));
    const Bytes negative = hn::BitCast(kBytes, hn::Neg(hn::Min(weights[v], zero)));
    return hn::SaturatedAdd(hn::OddEven(negative, positive),
                            hn::Reverse2(kBytes, hn::OddEven(positive, negative)));
  }

  Weights weights[2];
  uint32_t row;
};

// 255 * 128 and 127 * 254 fit in 16 bits. A load of 255 stands for any larger one too.
constexpr uint8_t MostLoad(ByteSpread a) { return a == ByteSpread::kAny ? 128 : 254; }

HWY_INLINE bool CannotSaturate(Bytes first_load, Bytes second_load, uint8_t most) {
  return hn::AllFalse(kBytes, hn::Gt(hn::Max(first_load, second_load), hn::Set(kBytes, most)));
}

// Writes quads in pairs where it can, and keeps the others until the end.
class PanelWriter {
 public:
  PanelWriter(int8_t* weights, uint32_t* quad_rows, uint8_t most_load)
      : weights_(weights), quad_rows_(quad_rows), most_load_(most_load) {}

  void Add(const Quad& quad) {
    // Looking further back finds few more pairs, and scatters the reads of A.
    constexpr int64_t kWindow = 32;
    const Bytes loads[2] = {quad.Load(0), quad.Load(1)};
    const auto oldest = waiting_.end() - std::min(kWindow, std::ssize(waiting_));
    for (auto other = oldest; other != waiting_.end(); ++other) {
      const auto together = [&](int v) HWY_ATTR {
        return hn::SaturatedAdd(loads[v], hn::LoadU(kBytes, other->loads + v * kVectorBytes));
      };
      if (!CannotSaturate(together(0), together(1), most_load_)) continue;
      Write(*other);
      waiting_.erase(other);
      Write(Keep(quad, loads));
      return;
    }
    waiting_.push_back(Keep(quad, loads));
  }

  PackedBytes::Panel Finish(int64_t first) {
    const int64_t pairs = written_ / 2;
    for (const Kept& quad : waiting_) Write(quad);
    return {first, pairs, std::ssize(waiting_)};
  }

 private:
  struct Kept {
    int8_t weights[kQuadBytes];
    uint8_t loads[kQuadBytes];
    uint32_t row;
  };

  static Kept Keep(const Quad& quad, const Bytes* loads) {
    Kept kept;
    for (int v = 0; v < 2; ++v) {
      hn::StoreU(quad.weights[v], kWeights, kept.weights + v * kVectorBytes);
      hn::StoreU(loads[v], kBytes, kept.loads + v * kVectorBytes);
    }
    kept.row = quad.row;
    return kept;
  }

  void Write(const Kept& quad) {
    std::memcpy(weights_ + written_ * kQuadBytes, quad.weights, kQuadBytes);
    quad_rows_[written_++] = quad.row;
  }

  int8_t* weights_;
  uint32_t* quad_rows_;
  uint8_t most_load_;
  int64_t written_ = 0;
  std::vector<Kept> waiting_;
};

PackedBytes::Panel PackBytePanel(const ByteMatrix& b, ByteSpread a, int64_t column, int64_t first,
                                 int8_t* weights, uint32_t* quad_rows, int32_t* column_sums) {
  PanelWriter writer(weights + first * kQuadBytes, quad_rows + first, MostLoad(a));
  Ints sums[2] = {hn::Zero(kInts), hn::Zero(kInts)};
  for (int64_t row = 0; row < b.depth; row += 4) {
    Quad quad = Quad::Read(b, row, column);
    for (int v = 0; v < 2; ++v) {
      const Shorts pairs = hn::SatWidenMulPairwiseAdd(kShorts, hn::Set(kBytes, 1), quad.weights[v]);
      sums[v] = hn::Add(sums[v], AddPairs(pairs));
    }
    // Alone, any quad is safe with bytes up to 128.
    if (a == ByteSpread::kAny && !CannotSaturate(quad.Load(0), quad.Load(1), MostLoad(a))) {
      Quad half = quad;
      for (int v = 0; v < 2; ++v) {
        half.weights[v] = hn::ShiftRight<1>(quad.weights[v]);
        quad.weights[v] = hn::Sub(quad.weights[v], half.weights[v]);
      }
      writer.Add(half);
    }
    writer.Add(quad);
  }
  for (int v = 0; v < 2; ++v) hn::StoreU(sums[v], kInts, column_sums + v * kLanes);
  return writer.Finish(first);
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(BytePanelWidth);
HWY_EXPORT(PackBytePanel);

int64_t Int8PanelWidth() { return HWY_DYNAMIC_DISPATCH(BytePanelWidth)(); }

PackedBytes::Panel PackInt8Panel(const ByteMatrix& b, ByteSpread a, int64_t column, int64_t first,
                                 int8_t* weights, uint32_t* quad_rows, int32_t* column_sums) {
  return HWY_DYNAMIC_DISPATCH(PackBytePanel)(b, a, column, first, weights, quad_rows, column_sums);
}

}  // namespace onnxd::simd
#endif
