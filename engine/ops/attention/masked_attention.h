// What com.microsoft's Attention, MultiHeadAttention and DecoderMaskedMultiHeadAttention share:
// their attributes, the int32 mask, the attention bias, and a cache of fixed capacity.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "engine/graph/node_reader.h"
#include "engine/ops/attention/multi_head.h"

namespace onnxd {

class MaskedAttention : public Operator {
 public:
  double Flops(const NodeInfo& node) const override { return Measure(node)->Flops(); }

 protected:
  struct CommonInputs {
    int mask;
    int attention_bias;
    // Set if past and present have one fixed capacity: the index of the input that gives the used
    // length.
    std::optional<int> past_length;
  };
  MaskedAttention(NodeReader& node, const CommonInputs& inputs, bool causal);

  int64_t head_count() const { return heads_; }

  // Measures the operands, assuming that the whole past is in use.
  virtual absl::StatusOr<MultiHead> MeasureOperands(const NodeInfo& node) const = 0;

  // Calls MeasureOperands and checks the common inputs. With a fixed capacity, the past's length
  // may be unknown.
  absl::StatusOr<MultiHead> Measure(const NodeInfo& node) const;
  // The sizes of one run, once the past's length is known.
  absl::StatusOr<MultiHead> MeasureRun(const MultiHead& planned, const RunContext& run) const;

  // Returns 0 if each sample has its own part of the mask and of these inputs; otherwise nullopt.
  std::optional<int> BatchAxisWith(const BatchContext& ctx, const std::array<int, 5>& inputs) const;

  // `args` holds the query and the new keys and values.
  absl::Status Attend(const MultiHead& heads, simd::AttentionArgs args,
                      const MultiHead::Caches& caches, RunContext& run) const;

 private:
  absl::StatusOr<Tensor> MaskAsBias(const MultiHead& heads, const Tensor& mask) const;

  CommonInputs inputs_;
  int64_t heads_;
  float scale_;
  // The value added to the score of a masked-out key.
  float mask_filter_value_;
  bool causal_;
};

}  // namespace onnxd
