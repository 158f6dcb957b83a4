// Splits B into quads, and pairs those that cannot saturate together. See gemm.h.
#include <algorithm>
#include <cstring>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/int8/pack.cc"
#include "hwy/foreach_target.h"
// Must be included after foreach_target.h.
#include "engine/kernels/int8/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {
namespace {

using namespace int8;

int64_t Int8PanelWidth() { return kPanelWidth; }

// Four rows of a panel, each column's four weights side by side.
struct Quad {
  static Quad Read(const Int8Matrix& b, int64_t row, int64_t column) {
    const int64_t rows = std::min<int64_t>(4, b.k - row);
    const int64_t columns = std::min(kPanelWidth, b.columns - column);
    const uint8_t* from = b.data + row * b.k_stride + column * b.column_stride;
    const uint8_t flip = b.is_signed ? 0 : 0x80;
    HWY_ALIGN uint8_t bytes[kQuadBytes];
    std::memset(bytes, flip, kQuadBytes);
    if (rows == 4 && b.k_stride == 1) {
      for (int64_t n = 0; n < columns; ++n)
        std::memcpy(bytes + 4 * n, from + n * b.column_stride, 4);
    } else if (rows == 4 && columns == kPanelWidth && b.column_stride == 1) {
      const hn::CappedTag<uint8_t, kPanelWidth> d;
      const auto line = [&](int k) HWY_ATTR { return hn::LoadU(d, from + k * b.k_stride); };
      hn::StoreInterleaved4(line(0), line(1), line(2), line(3), d, bytes);
    } else {
      for (int64_t k = 0; k < rows; ++k) {
        for (int64_t n = 0; n < columns; ++n) {
          bytes[4 * n + k] = from[k * b.k_stride + n * b.column_stride];
        }
      }
    }
    const auto half = [&](int v) HWY_ATTR {
      return hn::BitCast(
          kWeights, hn::Xor(hn::Load(kBytes, bytes + v * kVectorBytes), hn::Set(kBytes, flip)));
    };
    return {{half(0), half(1)}, static_cast<uint32_t>(row)};
  }

  // The quad's "load": for each 16-bit lane, the sum of its positive weights in one byte and that
  // of its negative ones in the other, both as saturated magnitudes.
  Bytes Load(int v) const {
    const Weights zero = hn::Zero(kWeights);
    const Bytes positive = hn::BitCast(kBytes, hn::Max(weights[v], zero));
    const Bytes negative = hn::BitCast(kBytes, hn::Neg(hn::Min(weights[v], zero)));
    return hn::SaturatedAdd(hn::OddEven(negative, positive),
                            hn::Reverse2(kBytes, hn::OddEven(positive, negative)));
  }

  void Store(int8_t* to) const {
    for (int v = 0; v < 2; ++v) hn::StoreU(weights[v], kWeights, to + v * kVectorBytes);
  }

  // The first two rows of every column, and then the last two.
  void StoreInPairs(int8_t* to) const {
    int8_t bytes[kQuadBytes];
    Store(bytes);
    for (int64_t n = 0; n < kPanelWidth; ++n) {
      std::memcpy(to + 2 * n, bytes + 4 * n, 2);
      std::memcpy(to + 2 * (kPanelWidth + n), bytes + 4 * n + 2, 2);
    }
  }

  Weights weights[2];
  uint32_t row;
};

// 255 * 128 and 127 * 254 fit in 16 bits. A load of 255 stands for any larger one too.
constexpr uint8_t MostLoad(Int8Spread a) { return a == Int8Spread::kAny ? 128 : 254; }

HWY_INLINE bool CannotSaturate(Bytes first_load, Bytes second_load, uint8_t most) {
  return hn::AllFalse(kBytes, hn::Gt(hn::Max(first_load, second_load), hn::Set(kBytes, most)));
}

// Joins quads into pairs and pairs into fours where it can, and then writes them in that order.
class PanelWriter {
 public:
  explicit PanelWriter(uint8_t most_load) : most_load_(most_load) {}

  void Add(const Quad& quad) {
    Group group = {.quads = {static_cast<uint32_t>(quads_.size())}};
    Kept& kept = quads_.emplace_back();
    kept.row = quad.row;
    quad.Store(kept.weights);
    for (int v = 0; v < 2; ++v) hn::StoreU(quad.Load(v), kBytes, group.loads + v * kVectorBytes);
    int level = 0;
    while (level + 1 < kLevels && Join(group, level)) ++level;
    groups_[level].push_back(group);
  }

  PackedInt8::Panel Write(int64_t first, int8_t* weights, uint32_t* quad_rows) const {
    int64_t next = first;
    for (int level = kLevels - 1; level >= 0; --level) {
      for (const Group& group : groups_[level]) {
        for (int i = 0; i < 1 << level; ++i, ++next) {
          const Kept& quad = quads_[group.quads[i]];
          std::memcpy(weights + next * kQuadBytes, quad.weights, kQuadBytes);
          quad_rows[next] = quad.row;
        }
      }
    }
    return {first, std::ssize(groups_[2]), std::ssize(groups_[1]), std::ssize(groups_[0])};
  }

 private:
  // A group of level n has 2^n quads.
  static constexpr int kLevels = 3;

  struct Kept {
    int8_t weights[kQuadBytes];
    uint32_t row;
  };
  struct Group {
    uint32_t quads[1 << (kLevels - 1)];
    uint8_t loads[kQuadBytes];
  };

  // Merges an earlier group of the same level into `group`, if there is one with which it still
  // cannot saturate.
  bool Join(Group& group, int level) {
    // Looking further back finds few more partners, and scatters the reads of A.
    constexpr int64_t kWindow = 32;
    std::vector<Group>& waiting = groups_[level];
    const auto oldest = waiting.end() - std::min(kWindow, std::ssize(waiting));
    for (auto other = oldest; other != waiting.end(); ++other) {
      const auto together = [&](int v) HWY_ATTR {
        return hn::SaturatedAdd(hn::LoadU(kBytes, group.loads + v * kVectorBytes),
                                hn::LoadU(kBytes, other->loads + v * kVectorBytes));
      };
      if (!CannotSaturate(together(0), together(1), most_load_)) continue;
      for (int v = 0; v < 2; ++v) hn::StoreU(together(v), kBytes, group.loads + v * kVectorBytes);
      std::copy_n(other->quads, 1 << level, group.quads + (1 << level));
      waiting.erase(other);
      return true;
    }
    return false;
  }

  uint8_t most_load_;
  std::vector<Kept> quads_;
  std::vector<Group> groups_[kLevels];
};

// An odd last quad stays as it is.
void InterleaveQuads(int8_t* weights, int64_t quads) {
  for (; quads >= 2; quads -= 2, weights += 2 * kQuadBytes) {
    int8_t pair[2][kPanelWidth][4];
    std::memcpy(pair, weights, sizeof(pair));
    for (int64_t i = 0; i < 2 * kPanelWidth; ++i)
      std::memcpy(weights + 4 * i, pair[i % 2][i / 2], 4);
  }
}

PackedInt8::Panel PackInt8Panel(const Int8Matrix& b, Int8Spread a, Int8Method method, bool widened,
                                int64_t column, int64_t first, int8_t* weights, uint32_t* quad_rows,
                                int32_t* column_sums) {
  PanelWriter writer(MostLoad(a));
  Ints sums[2] = {hn::Zero(kInts), hn::Zero(kInts)};
  for (int64_t row = 0; row < b.k; row += 4) {
    Quad quad = Quad::Read(b, row, column);
    for (int v = 0; v < 2; ++v) {
      const Shorts pairs = hn::SatWidenMulPairwiseAdd(kShorts, hn::Set(kBytes, 1), quad.weights[v]);
      sums[v] = hn::Add(sums[v], AddPairs(pairs));
    }
    if (method != Int8Method::kPairs || widened) {
      int8_t* to = weights + (first + row / 4) * kQuadBytes;
      widened ? quad.StoreInPairs(to) : quad.Store(to);
      quad_rows[first + row / 4] = quad.row;
      continue;
    }
    // Alone, any quad is safe with activations up to 128.
    if (a == Int8Spread::kAny && !CannotSaturate(quad.Load(0), quad.Load(1), MostLoad(a))) {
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
  if (method == Int8Method::kPairs && !widened) return writer.Write(first, weights, quad_rows);
  if (method == Int8Method::kMatrices)
    InterleaveQuads(weights + first * kQuadBytes, CeilDiv(b.k, 4));
  return {.first = first, .singles = CeilDiv(b.k, 4)};
}

}  // namespace
}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxd::simd {

HWY_EXPORT(Int8PanelWidth);
HWY_EXPORT(PackInt8Panel);

int64_t Int8PanelWidth() { return HWY_DYNAMIC_DISPATCH(Int8PanelWidth)(); }

PackedInt8::Panel PackInt8Panel(const Int8Matrix& b, Int8Spread a, Int8Method method, bool widened,
                                int64_t column, int64_t first, int8_t* weights, uint32_t* quad_rows,
                                int32_t* column_sums) {
  return HWY_DYNAMIC_DISPATCH(PackInt8Panel)(b, a, method, widened, column, first, weights,
                                             quad_rows, column_sums);
}

}  // namespace onnxd::simd
#endif
