#pragma once

#include <array>
#include <optional>
#include <vector>

#include "engine/graph/operator.h"

namespace onnxd {

// MatMul(Softmax(masks(scale * MatMul(query, keys))), values) on float32 operands of 3 or 4 axes,
// with all the broadcasting that those operators do. Each input from kFirstMask on is the float32
// bias of an Add or the condition of a Where, and they are applied in order.
class FusedAttention final : public Operator {
 public:
  enum Input : uint8_t { kQuery, kKeys, kValues, kFirstMask };

  // A Where mask, which writes `value` where its condition equals `when`.
  struct Fill {
    bool when;
    float value;
  };

  struct Options {
    // Each of the first three inputs is read through a Transpose, and the result is written through
    // one. The permutations of the query and the result keep the last axis in place.
    std::array<Shape, 3> input_permutations;
    Shape output_permutation;
    // `scale` multiplies the scores; `operand_scale` multiplies the operands of the matmul that
    // computes them.
    float scale = 1;
    float operand_scale = 1;
    // One entry per mask: a Fill for a Where, nullopt for an Add.
    std::vector<std::optional<Fill>> fills;
    // A NaN that comes out of the softmax becomes 0.
    bool nan_as_zero = false;
  };

  explicit FusedAttention(Options options) : options_(std::move(options)) {}

  const Options& options() const { return options_; }

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  double Flops(const NodeInfo& node) const override;

 private:
  Options options_;
};

}  // namespace onnxd
