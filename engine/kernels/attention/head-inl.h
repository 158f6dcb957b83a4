// The attention of one head of one sample. Include it after hwy/foreach_target.h.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "engine/kernels/attention/attention.h"
#include "engine/kernels/gemm/gemm.h"

#if defined(ONNXD_KERNELS_HEAD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXD_KERNELS_HEAD_INL_H_
#undef ONNXD_KERNELS_HEAD_INL_H_
#else
#define ONNXD_KERNELS_HEAD_INL_H_
#endif

#include <hwy/highway.h>

#include "engine/kernels/attention/score_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxd::simd::HWY_NAMESPACE {

inline constexpr int64_t kScoreLanes = hn::MaxLanes(hn::ScalableTag<float>());

struct KeyRange {
  int64_t size() const { return end - begin; }

  int64_t begin;
  int64_t end;
};

// One query's softmax over some keys. Its denominator is sum * exp(peak).
struct SoftmaxState {
  float peak;
  float sum;
};

// One thread's scratch memory.
struct HeadScratch {
  // A block's rows of scores. Each is padded to whole vectors, since storing part of one is slow,
  // and by one more vector for a window that starts in the middle of one.
  float* scores;
  // Null if the keys and values are read in place.
  float* packed_keys;
  float* packed_values;
};

class Head {
 public:
  // Splits the keys visible to the head's queries into `key_parts` ranges, and covers range
  // `key_part`.
  Head(const AttentionArgs& args, int64_t index, const HeadScratch& scratch, int64_t key_part = 0,
       int64_t key_parts = 1)
      : args_(args),
        sizes_(args.sizes),
        sample_(index / sizes_.heads),
        head_(index % sizes_.heads),
        extent_(args.extent ? args.extent(sample_) : SequenceExtent{}),
        in_place_(scratch.packed_keys == nullptr),
        is_partial_(key_parts > 1),
        scores_all_keys_(args.scores.data != nullptr && args.scores.stage < ScoreStage::kMasked),
        sink_(args.sinks != nullptr && key_part == 0 ? args.sinks[head_] : kMinusInfinity),
        scores_(scratch.scores),
        keys_{0, std::clamp<int64_t>(extent_.valid_keys, 0, sizes_.keys)} {
    const KeyRange seen = {Visible(0).begin, Visible(sizes_.queries - 1).end};
    keys_ = {seen.begin + seen.size() * key_part / key_parts,
             seen.begin + seen.size() * (key_part + 1) / key_parts};
    packed_ = scores_all_keys_ ? KeyRange{0, sizes_.keys} : keys_;
    if (in_place_) return;
    packed_keys_ = PackB({Key(packed_.begin), sizes_.head_size, packed_.size(),
                          args.key.column_stride, args.key.row_stride},
                         scratch.packed_keys);
    if (args.operand_scale != 1) {
      ScaleRow(scratch.packed_keys, sizes_.head_size * RoundUp(packed_.size(), PanelWidth()),
               args.operand_scale);
    }
    packed_values_ = PackB({Value(keys_.begin), keys_.size(), sizes_.value_head_size,
                            args.value.row_stride, args.value.column_stride},
                           scratch.packed_values);
  }

  // Writes the results of the queries from `first` on to their place in the output.
  void RunBlock(int64_t first, int64_t rows) const {
    SoftmaxState states[kMaxBlockQueries];
    RunBlock(first, rows, args_.output.At(sample_, head_, first), args_.output.row_stride, states);
  }

  // Writes the results to `output` instead, and the softmax states needed to merge key parts to
  // `states`.
  void RunBlock(int64_t first, int64_t rows, float* output, int64_t output_stride,
                SoftmaxState* states) const {
    // Keys that no query of the block sees are left out of both matmuls.
    const KeyRange top = Visible(first);
    const KeyRange bottom = Visible(first + rows - 1);
    const KeyRange seen = {top.begin, bottom.end};
    const bool all_see_all = top.end == seen.end && bottom.begin == seen.begin;
    const KeyRange scored = ScoredKeys(seen);
    const bool starts_vary = bottom.begin > scored.begin;
    const int64_t stride = RoundUp(scored.size(), kScoreLanes) + (starts_vary ? kScoreLanes : 0);
    Score(first, rows, scored, stride);
    if (args_.softcap > 0 || scores_all_keys_) {
      for (int64_t row = 0; row < rows; ++row) Cap(first + row, scored, scores_ + row * stride);
    }

    // Each step ends in a long chain of dependent instructions. Taking all the rows through one
    // step before the next lets those chains overlap.
    Row storage[kMaxBlockQueries];
    const std::span<Row> block(storage, rows);
    for (int64_t row = 0; row < rows; ++row) {
      const KeyRange keys = all_see_all ? seen : Visible(first + row);
      block[row] = {first + row, keys, scores_ + row * stride + (keys.begin - scored.begin),
                    kMinusInfinity};
    }
    Mask(block);
    // Normalizing the output, which is shorter than the weights, saves a pass over them.
    float factors[kMaxBlockQueries];
    for (int64_t row = 0; row < rows; ++row) {
      states[row] = Exponentiate(block[row]);
      factors[row] = states[row].sum == 0 ? 1 : 1 / states[row].sum;
    }
    for (int64_t row = 0; row < rows && (!all_see_all || args_.scores.data != nullptr); ++row) {
      const auto& [query, keys, weights, peak] = block[row];
      std::fill(weights - (keys.begin - seen.begin), weights, 0.0f);
      std::fill(weights + keys.size(), weights + (seen.end - keys.begin), 0.0f);
      Report(ScoreStage::kNormalized, query, keys, weights, factors[row]);
    }

    float* weights = scores_ + (seen.begin - scored.begin);
    WeighValues(rows, seen, weights, stride, output, output_stride);
    if (ScaleToFinite(output, output_stride, rows, sizes_.value_head_size, factors)) return;
    // A sum of huge values can overflow where their weighted mean does not.
    for (int64_t row = 0; row < rows; ++row)
      ScaleRow(weights + row * stride, seen.size(), factors[row]);
    WeighValues(rows, seen, weights, stride, output, output_stride);
  }

 private:
  // One query of a block.
  struct Row {
    int64_t query;
    // The keys visible to this query, and their scores.
    KeyRange keys;
    float* scores;
    // The largest masked score. Like RowPeak, it may miss a NaN.
    float peak;
  };

  const float* Key(int64_t k) const { return args_.key.At(sample_, head_ / args_.group, k); }
  const float* Value(int64_t k) const { return args_.value.At(sample_, head_ / args_.group, k); }

  KeyRange Visible(int64_t query) const {
    const int64_t position = extent_.first_query + query;
    return {std::clamp(position - args_.left_window, keys_.begin, keys_.end),
            std::clamp(position + args_.right_window + 1, keys_.begin, keys_.end)};
  }

  // The range of keys to score in order to cover `seen`. With packed keys, the range must start on
  // a panel boundary.
  KeyRange ScoredKeys(KeyRange seen) const {
    if (scores_all_keys_) return packed_;
    if (in_place_) return seen;
    return {seen.begin - (seen.begin - packed_.begin) % PanelWidth(), seen.end};
  }

  void Score(int64_t first, int64_t rows, KeyRange keys, int64_t stride) const {
    if (!in_place_) {
      return Gemm(
          {.rows = rows,
           .a = args_.query.At(sample_, head_, first),
           .a_stride = args_.query.row_stride,
           .b = packed_keys_.Columns(keys.begin - packed_.begin, RoundUp(keys.size(), kScoreLanes)),
           .c = scores_,
           .c_stride = stride,
           .epilogue = {.alpha = args_.scale}});
    }
    for (int64_t row = 0; row < rows; ++row) {
      ScoreKeys(args_, args_.query.At(sample_, head_, first + row), Key(keys.begin), keys.size(),
                scores_ + row * stride);
    }
  }

  void Cap(int64_t query, KeyRange keys, float* scores) const {
    Report(ScoreStage::kScaled, query, keys, scores);
    if (args_.softcap > 0) {
      ScaleRow(scores, keys.size(), 1 / args_.softcap);
      Activate(Activation::Tanh(), scores, keys.size(), scores);
      ScaleRow(scores, keys.size(), args_.softcap);
    }
    Report(ScoreStage::kCapped, query, keys, scores);
  }

  template <typename T>
  const T* MaskRow(const HeadArray<const T>& mask, int64_t query, int64_t key) const {
    return mask.At(sample_, head_, query) + (extent_.first_mask_column + key) * mask.column_stride;
  }

  // Applies the masks, and sets each row's `peak`.
  void Mask(std::span<Row> block) const {
    if (args_.edit_scores) {
      for (const Row& row : block) {
        if (row.keys.size() == 0) continue;
        args_.edit_scores(head_, extent_.first_query + row.query, row.keys.begin,
                          {row.scores, static_cast<size_t>(row.keys.size())});
      }
    }
    for (const ScoreMask& mask : args_.masks) {
      if (mask.condition.data == nullptr) {
        AddToBlock(mask.bias, block);
        continue;
      }
      for (const Row& row : block) {
        if (row.keys.size() == 0) continue;
        FillWhere(mask, MaskRow(mask.condition, row.query, row.keys.begin), row.keys.size(),
                  row.scores);
      }
    }
    if (args_.masks.empty() || args_.masks.back().condition.data != nullptr) {
      constexpr float kZero = 0;
      AddToBlock({.data = &kZero, .column_stride = 0}, block);
    }
    if (args_.scores.data == nullptr) return;
    for (const Row& row : block) Report(ScoreStage::kMasked, row.query, row.keys, row.scores);
  }

  void AddToBlock(const HeadArray<const float>& bias, std::span<Row> block) const {
    if (keys_.size() == 0) return;
    const float* origin = MaskRow(bias, 0, 0);
    const int64_t row_stride = bias.row_stride;
    const int64_t step = bias.column_stride;
    for (Row& row : block) {
      if (row.keys.size() == 0) continue;
      row.peak = AddBias(origin + row.query * row_stride + row.keys.begin * step, step,
                         row.keys.size(), row.scores);
    }
  }

  // A key part with only masked keys has no weight, whatever the whole row turns out to be.
  HWY_NOINLINE bool IsFullyMasked(int64_t query, KeyRange keys, const float* scores) const {
    const auto all_masked = [&](const float* row, int64_t step) {
      return std::all_of(row, row + (step == 0 ? 1 : keys.size()),
                         [](float score) { return score == kMinusInfinity; });
    };
    if (is_partial_) return all_masked(scores, 1);
    if (args_.zero_rows != ZeroRows::kFullyMasked) return false;
    return all_masked(scores, 1) || std::ranges::any_of(args_.masks, [&](const ScoreMask& mask) {
             return mask.bias.data != nullptr &&
                    all_masked(MaskRow(mask.bias, query, keys.begin), mask.bias.column_stride);
           });
  }

  // Turns one query's scores into weights that are not yet normalized.
  HWY_INLINE SoftmaxState Exponentiate(const Row& row) const {
    auto [query, keys, scores, peak] = row;
    const bool has_sink = sink_ != kMinusInfinity;
    const bool has_peak = peak > kMinusInfinity;
    if (keys.size() > 0 && (has_peak || !IsFullyMasked(query, keys, scores))) {
      peak = std::max(peak, sink_);
      float sum = SumOfExponentials(scores, RoundUp(keys.size(), kScoreLanes), peak, scores);
      if (has_sink) sum += std::exp(sink_ - peak);
      if (!std::isnan(sum) || args_.zero_rows != ZeroRows::kAnyNan || is_partial_)
        return {peak, sum};
    }
    std::fill_n(scores, keys.size(), 0.0f);
    return {sink_, has_sink ? 1.0f : 0.0f};
  }

  void WeighValues(int64_t rows, KeyRange keys, const float* weights, int64_t stride, float* output,
                   int64_t output_stride) const {
    if (!in_place_) {
      // Neighbouring values are alike, so a running sum over many keys grows and loses their low
      // bits. Each slice of keys is summed apart.
      constexpr int64_t kSlice = 256;
      for (int64_t first = 0; first == 0 || first < keys.size(); first += kSlice) {
        const int64_t count = std::min(kSlice, keys.size() - first);
        Gemm({.rows = rows,
              .a = weights + first,
              .a_stride = stride,
              .b = packed_values_.Rows(keys.begin - keys_.begin + first, count),
              .c = output,
              .c_stride = output_stride,
              .epilogue = {.residual = first > 0 ? output : nullptr,
                           .residual_stride = output_stride}});
      }
      return;
    }
    for (int64_t row = 0; row < rows; ++row) {
      SumWeightedRows(weights + row * stride, Value(keys.begin), args_.value.row_stride,
                      keys.size(), sizes_.value_head_size, output + row * output_stride);
    }
  }

  // Copies one query's scores to the scores output, if `stage` is the requested stage.
  HWY_INLINE void Report(ScoreStage stage, int64_t query, KeyRange keys, const float* scores,
                         float factor = 1) const {
    const ScoreOutput& out = args_.scores;
    if (out.data == nullptr || out.stage != stage) return;
    const float hidden = stage == ScoreStage::kNormalized ? 0 : out.hidden;
    float* row = out.data + ((sample_ * sizes_.heads + head_) * sizes_.queries + query) * out.keys;
    for (int64_t k = 0; k < out.keys; ++k) {
      row[k] = k >= keys.begin && k < keys.end ? scores[k - keys.begin] * factor : hidden;
    }
  }

  const AttentionArgs& args_;
  const AttentionSizes& sizes_;
  int64_t sample_;
  int64_t head_;
  SequenceExtent extent_;
  bool in_place_;
  bool is_partial_;
  // True if the scores output also needs the scores of masked-out keys.
  bool scores_all_keys_;
  // The head's sink logit, or minus infinity if it has no sink.
  float sink_;
  float* scores_;
  // The keys that this object covers, and the keys held in `packed_keys_`.
  KeyRange keys_;
  KeyRange packed_;
  PackedB packed_keys_;
  PackedB packed_values_;
};

}  // namespace onnxd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
