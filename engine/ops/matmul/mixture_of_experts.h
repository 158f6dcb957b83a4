#pragma once

#include <cstdint>
#include <optional>

#include "engine/graph/operator.h"
#include "engine/kernels/elementwise/activation.h"

namespace onnxd {

// A feed-forward layer in which each token runs through the k experts with its highest router
// logits, and gets the weighted sum of their results. An expert computes
//   fc2(activation(fc1(x)))   or, with a gate,   fc2(activation(gate) * (up + up_offset))
// where the gate comes from fc1, and `up` from fc1 or fc3. Input 0 holds the tokens, and input 1
// the logits.
class MixtureOfExperts final : public Operator {
 public:
  static constexpr int kAbsent = 1 << 30;

  // Where the operands of one linear layer are among the node's inputs. The weights are
  // [experts, N, K], packed along K.
  struct Layer {
    int weights;
    int bias;
    int scales = kAbsent;
    int zeros = kAbsent;
    // The bits per quantized weight; 0 for float32 weights.
    int bits = 0;
  };

  // How fc1's output holds both the gate and `up`.
  enum class Fusion : uint8_t { kNone, kInterleaved, kConcatenated };

  struct Options {
    Layer fc1;
    Layer fc2;
    Layer fc3;
    // The quantization block size along K; 0 for one scale per output channel.
    int64_t block_size = 0;

    int64_t k = 1;
    // Whether the weights of a token's k experts are scaled to sum to 1.
    bool normalizes = false;
    // The input that holds the routing weights. If it is absent, they are the softmax of the
    // logits.
    int routing_weights = kAbsent;

    simd::Activation activation;
    Fusion fusion = Fusion::kNone;
    // The gate is clamped to at most this, and `up` to within plus or minus this.
    float limit = simd::Activation::kInfinity;
    float up_offset = 0;
  };

  explicit MixtureOfExperts(const Options& options) : options_(options) {}

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;

 private:
  Options options_;
};

}  // namespace onnxd
