#pragma once

#include <cstdint>

#include "engine/graph/operator.h"

namespace onnxd {

// Softmax, LogSoftmax and Hardmax.
class Softmax final : public Operator {
 public:
  enum class Kind : uint8_t { kPlain, kLogarithm, kHard };

  // With `to_end`, `axis` and all later axes are normalized as one.
  Softmax(Kind kind, int64_t axis, bool to_end) : kind_(kind), axis_(axis), to_end_(to_end) {}

  bool IsOverLastAxis(int rank) const { return axis_ == -1 || axis_ == rank - 1; }

  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;

 private:
  Kind kind_;
  int64_t axis_;
  bool to_end_;
};

}  // namespace onnxd
