#pragma once

#include "engine/graph/operator.h"
#include "engine/ops/normalization/batch_norm.h"

namespace onnxd {

// BatchNormalization by the statistics of the batch itself, which is how a layer without running
// statistics is exported. Samples affect each other, so it has no batch axis.
//
// Outputs 1 and 2 are the updated running mean and variance. Before opset 14, outputs 3 and 4 are
// the batch's own.
class TrainingBatchNormalization final : public Operator {
 public:
  TrainingBatchNormalization(BatchNormalization::Options options, float momentum)
      : inference_(options), momentum_(momentum) {}

  DType OutputType(const NodeInfo& node, int output) const override;
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;

 private:
  template <typename T>
  void NormalizeChannel(AxisSplit split, int64_t channel, RunContext& run) const;

  // The inference-mode operator, which holds the options and checks the operands.
  BatchNormalization inference_;
  double momentum_;
};

}  // namespace onnxd
