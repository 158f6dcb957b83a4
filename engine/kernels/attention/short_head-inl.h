// The attention of one head over few keys, as in a sentence. Include it after hwy/foreach_target.h.
//
// Packing would cost as much as the arithmetic here, so keys and values are read in place. The
// scores are computed transposed, with a query in each lane, so the softmax needs no reduction
// across lanes.
#include <algorithm>
#include <cstdint>

#include "engine/kernels/attention/attention.h"
#include "engine/kernels/common/registers.h"

#if defined(ONNXD_KERNELS_SHORT_HEAD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_SHORT_HEAD_INL_H_
#undef ONNXD_KERNELS_SHORT_HEAD_INL_H_
#else
#define ONNXD_KERNELS_SHORT_HEAD_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/reduction/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {

class ShortHead {
 public:
  static bool Suits(const AttentionArgs& args) {
    const AttentionSizes& sizes = args.sizes;
    return sizes.queries > 2 && sizes.queries <= kMaxTokens && sizes.keys <= kMaxTokens &&
           sizes.head_size <= kMaxHeadSize && !sizes.strided && args.softcap <= 0 &&
           args.left_window == AttentionArgs::kUnbounded &&
           args.right_window == AttentionArgs::kUnbounded && !args.edit_scores &&
           args.sinks == nullptr && args.scores.data == nullptr;
  }

  ShortHead(const AttentionArgs& args, int64_t index)
      : args_(args), sample_(index / args.sizes.heads), head_(index % args.sizes.heads) {
    const SequenceExtent extent = args.extent ? args.extent(sample_) : SequenceExtent{};
    keys_ = std::clamp<int64_t>(extent.valid_keys, 0, args.sizes.keys);
    first_mask_column_ = extent.first_mask_column;
  }

  // Returns false if the head needs the general kernel, which has the rules for results that are
  // not finite, and applies conditions.
  bool Run() {
    const auto fills = [this](const ScoreMask& mask) { return FillsAny(mask); };
    if (keys_ == 0 || std::ranges::any_of(args_.masks, fills)) return false;
    for (int64_t first = 0; first < args_.sizes.queries; first += kBlock) {
      const int64_t rows = std::min(kBlock, args_.sizes.queries - first);
      if (!(rows > kLanes ? RunBlock<2>(first, rows) : RunBlock<1>(first, rows))) return false;
    }
    return true;
  }

 private:
  using D = hn::ScalableTag<float>;
  using V = hn::Vec<D>;
  static constexpr int64_t kLanes = hn::MaxLanes(D());
  // The queries that are scored together.
  static constexpr int64_t kBlock = 2 * kLanes;
  // With more tokens, packing pays for itself.
  static constexpr int64_t kMaxTokens = 64;
  static constexpr int64_t kMaxHeadSize = 128;
  // Eight sums hide the latency of an FMA, and fit 16 registers with their operands.
  static constexpr int kSums = 8;

  // Calls take(c, column) for each column of a matrix of at most kLanes rows. Lanes past the rows
  // repeat the last one.
  template <typename Take>
  static HWY_INLINE void ForColumns(const float* matrix, int64_t stride, int64_t rows,
                                    int64_t columns, const Take& take) {
    const D d;
    for (int64_t first = 0; first < columns; first += kLanes) {
      const int64_t count = std::min(kLanes, columns - first);
      V lines[kLanes];
      ONNXD_UNROLLED for (int64_t i = 0; i < kLanes; ++i) {
        lines[i] = hn::LoadN(d, matrix + std::min(i, rows - 1) * stride + first, count);
      }
#if HWY_TARGET != HWY_SCALAR
      ONNXD_UNROLLED for (int64_t round = 1; round < kLanes; round *= 2) {
        V next[kLanes];
        ONNXD_UNROLLED for (int64_t i = 0; i < kLanes / 2; ++i) {
          next[2 * i] = hn::InterleaveWholeLower(d, lines[i], lines[i + kLanes / 2]);
          next[2 * i + 1] = hn::InterleaveWholeUpper(d, lines[i], lines[i + kLanes / 2]);
        }
        ONNXD_UNROLLED for (int64_t i = 0; i < kLanes; ++i) lines[i] = next[i];
      }
#endif
      // The buffers have space for the columns past the last, which are zeros.
      ONNXD_UNROLLED for (int64_t i = 0; i < kLanes; ++i) take(first + i, lines[i]);
    }
  }

  template <int kVectors>
  bool RunBlock(int64_t first, int64_t rows) {
    const D d;
    const V operand_scale = hn::Set(d, args_.operand_scale);
    for (int64_t row = 0; row < rows; row += kLanes) {
      ForColumns(args_.query.At(sample_, head_, first + row), args_.query.row_stride, rows - row,
                 args_.sizes.head_size, [&](int64_t i, V column) HWY_ATTR {
                   hn::Store(hn::Mul(column, operand_scale), d, queries_ + i * kBlock + row);
                 });
    }
    Score<kVectors>();
    for (const ScoreMask& mask : args_.masks) {
      if (mask.condition.data == nullptr) AddBias(mask.bias, first, rows);
    }
    Exponentiate<kVectors>();
    return WeighValues(first, rows);
  }

  template <int kVectors>
  HWY_INLINE void Score() {
    constexpr int kKeys = kSums / kVectors;
    const D d;
    const V scale = hn::Set(d, args_.scale);
    const float* all_keys = args_.key.At(sample_, head_ / args_.group);
    const int64_t stride = args_.key.row_stride;
    const int64_t size = args_.sizes.head_size;
    for (int64_t first = 0; first < keys_; first += kKeys) {
      const float* keys[kKeys];
      V sums[kKeys][kVectors];
      ONNXD_UNROLLED for (int k = 0; k < kKeys; ++k) {
        keys[k] = all_keys + std::min(first + k, keys_ - 1) * stride;
        ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) sums[k][v] = hn::Zero(d);
      }
      for (int64_t i = 0; i < size; ++i) {
        V queries[kVectors];
        ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
          queries[v] = hn::Load(d, queries_ + i * kBlock + v * kLanes);
        }
        ONNXD_UNROLLED for (int k = 0; k < kKeys; ++k) {
          const V key = hn::Set(d, keys[k][i]);
          ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
            sums[k][v] = hn::MulAdd(key, queries[v], sums[k][v]);
          }
        }
      }
      ONNXD_UNROLLED for (int k = 0; k < kKeys; ++k) {
        ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
          hn::Store(hn::Mul(sums[k][v], scale), d, scores_ + (first + k) * kBlock + v * kLanes);
        }
      }
    }
  }

  template <typename T>
  const T* MaskRow(const HeadArray<const T>& mask, int64_t query) const {
    return mask.At(sample_, head_, query) + first_mask_column_ * mask.column_stride;
  }

  bool FillsAny(const ScoreMask& mask) const {
    const HeadArray<const bool>& condition = mask.condition;
    if (condition.data == nullptr) return false;
    const int64_t columns = condition.column_stride == 0 ? 1 : keys_;
    for (int64_t row = 0; row < (condition.row_stride == 0 ? 1 : args_.sizes.queries); ++row) {
      const auto* flags = reinterpret_cast<const uint8_t*>(MaskRow(condition, row));
      if (std::count(flags, flags + columns, 0) != (mask.fills_when ? columns : 0)) return true;
    }
    return false;
  }

  // A sentence without padding has a mask of zeros, which is cheaper to check than to add.
  bool IsZero(const HeadArray<const float>& bias, int64_t first, int64_t rows) const {
    const D d;
    for (int64_t row = 0; row < (bias.row_stride == 0 ? 1 : rows); ++row) {
      const float* terms = MaskRow(bias, first + row);
      V bits = hn::Zero(d);
      ForVectors(bias.column_stride == 0 ? 1 : keys_, [&](int64_t i, auto count) HWY_ATTR {
        bits = hn::Or(bits, LoadSome(d, terms + i, count));
      });
      if (!hn::AllTrue(d, hn::Eq(bits, hn::Zero(d)))) return false;
    }
    return true;
  }

  void AddBias(const HeadArray<const float>& bias, int64_t first, int64_t rows) {
    if (IsZero(bias, first, rows)) return;
    const D d;
    for (int64_t row = 0; row < rows; row += kLanes) {
      const float* terms = MaskRow(bias, first + row);
      const auto add = [&](int64_t key, V term) HWY_ATTR {
        float* scores = scores_ + key * kBlock + row;
        if (key < keys_) hn::Store(hn::Add(hn::Load(d, scores), term), d, scores);
      };
      if (bias.row_stride == 0) {
        for (int64_t key = 0; key < keys_; ++key) {
          add(key, hn::Set(d, terms[key * bias.column_stride]));
        }
      } else if (bias.column_stride == 0) {
        HWY_ALIGN float column[kLanes];
        for (int64_t i = 0; i < kLanes; ++i) {
          column[i] = terms[std::min(i, rows - row - 1) * bias.row_stride];
        }
        for (int64_t key = 0; key < keys_; ++key) add(key, hn::Load(d, column));
      } else {
        ForColumns(terms, bias.row_stride, rows - row, keys_, add);
      }
    }
  }

  // Turns the scores into weights that are not yet normalized, and sets the factors that do that.
  template <int kVectors>
  HWY_INLINE void Exponentiate() {
    const D d;
    V peaks[kVectors];
    V sums[kVectors];
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      peaks[v] = hn::Set(d, kMinusInfinity);
      sums[v] = hn::Zero(d);
    }
    float* const end = scores_ + keys_ * kBlock;
    for (const float* scores = scores_; scores != end; scores += kBlock) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        peaks[v] = hn::Max(peaks[v], hn::Load(d, scores + v * kLanes));
      }
    }
    for (float* scores = scores_; scores != end; scores += kBlock) {
      ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        const V weight = FastExp(d, hn::Sub(hn::Load(d, scores + v * kLanes), peaks[v]));
        hn::Store(weight, d, scores + v * kLanes);
        sums[v] = hn::Add(sums[v], weight);
      }
    }
    ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      hn::Store(hn::Div(hn::Set(d, 1.0f), sums[v]), d, factors_ + v * kLanes);
    }
  }

  // Writes kVectors vectors of each row's result from `column` on, each with `count` lanes.
  // Returns a vector that has a NaN if any of them is not finite.
  template <int kVectors, typename Count>
  HWY_INLINE V WeighColumns(int64_t first, int64_t rows, int64_t column, Count count) const {
    constexpr int kRows = std::min<int>(kSums / kVectors, kLanes);
    const D d;
    const float* all_values = args_.value.At(sample_, head_ / args_.group) + column;
    const int64_t stride = args_.value.row_stride;
    V zeros = hn::Zero(d);
    for (int64_t row = 0; row < rows; row += kRows) {
      V sums[kRows][kVectors];
      ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
        ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(d);
      }
      for (int64_t key = 0; key < keys_; ++key) {
        V values[kVectors];
        ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
          values[v] = LoadSome(d, all_values + key * stride + v * kLanes, count);
        }
        ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
          const V weight = hn::Set(d, scores_[key * kBlock + row + r]);
          ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = hn::MulAdd(weight, values[v], sums[r][v]);
          }
        }
      }
      ONNXD_UNROLLED for (int r = 0; r < kRows; ++r) {
        if (row + r >= rows) continue;
        float* output = args_.output.At(sample_, head_, first + row + r) + column;
        ONNXD_UNROLLED for (int v = 0; v < kVectors; ++v) {
          const V result = hn::Mul(sums[r][v], hn::Set(d, factors_[row + r]));
          StoreSome(result, d, output + v * kLanes, count);
          zeros = hn::MulAdd(result, hn::Zero(d), zeros);
        }
      }
    }
    return zeros;
  }

  // True if every result is finite.
  HWY_NOINLINE bool WeighValues(int64_t first, int64_t rows) const {
    const D d;
    const int64_t width = args_.sizes.value_head_size;
    V zeros = hn::Zero(d);
    int64_t column = 0;
    for (; column + 2 * kLanes <= width; column += 2 * kLanes) {
      zeros = hn::Add(zeros, WeighColumns<2>(first, rows, column, AllLanes()));
    }
    for (; column < width; column += kLanes) {
      const auto count = static_cast<size_t>(std::min(kLanes, width - column));
      zeros = hn::Add(zeros, WeighColumns<1>(first, rows, column, count));
    }
    return hn::AllFalse(d, hn::IsNaN(zeros));
  }

  const AttentionArgs& args_;
  int64_t sample_;
  int64_t head_;
  int64_t keys_;
  int64_t first_mask_column_;
  // [head_size, kBlock] and [keys, kBlock].
  HWY_ALIGN float queries_[kMaxHeadSize * kBlock];
  HWY_ALIGN float scores_[kMaxTokens * kBlock];
  HWY_ALIGN float factors_[kBlock];
};

}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
