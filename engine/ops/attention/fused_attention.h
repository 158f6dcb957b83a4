#pragma once

#include "engine/graph/operator.h"

namespace onnxd {

// MatMul(Softmax(scale * MatMul(query, keys) + bias), values) on float32 operands of 3 or 4 axes,
// with all the broadcasting that those operators do. The bias is optional.
class FusedAttention final : public Operator {
 public:
  enum Input : uint8_t { kQuery, kKeys, kValues, kBias };

  struct Options {
    // Each of the first three inputs is read through a Transpose, and the result is written through
    // one. Those of the query and the result leave the last axis in its place.
    std::array<Shape, 3> input_permutations;
    Shape output_permutation;
    float scale = 1;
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
