#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/graph/operator.h"
#include "engine/kernels/elementwise/recurrent_cell.h"

namespace onnxd {

// RNN, GRU, LSTM and DynamicQuantizeLSTM. X * W is computed for all time steps in one GEMM, so each
// step computes only H * R.
class RecurrentLayer final : public Operator {
 public:
  enum Input : uint8_t {
    kX,
    kW,
    kR,
    kBias,
    kLengths,
    kInitialH,
    kInitialC,
    kPeepholes,
    kWScale,
    kWZero,
    kRScale,
    kRZero,
  };

  // Each value is the cell's number of gates.
  enum class Kind : uint8_t { kRnn = 1, kGru = 3, kLstm = 4 };

  struct Direction {
    bool reversed;
    // Its hidden size is filled in for each run.
    simd::RecurrentCell cell;
  };

  struct Options {
    Kind kind;
    std::vector<Direction> directions;
    // kUnknown to take it from the weights.
    int64_t hidden_size = kUnknown;
    bool batch_first = false;
    bool linear_before_reset = false;
    // W and R are int8 or uint8, with their last two axes swapped.
    bool quantized = false;
  };

  explicit RecurrentLayer(Options options) : options_(std::move(options)) {}

  DType OutputType(const NodeInfo&, int) const override { return DType::kFloat32; }
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;
  double Flops(const NodeInfo& node) const override;

 private:
  struct Sizes;
  struct Weights;
  class Pass;
  using AllWeights = std::vector<Weights>;

  Sizes GetSizes(const NodeInfo& node) const;
  absl::Status CheckWeights(const NodeInfo& node, const Sizes& sizes) const;
  absl::StatusOr<AllWeights> Pack(absl::FunctionRef<const Tensor&(Input)> input) const;
  absl::Status Run(const Sizes& sizes, RunContext& run) const;

  Options options_;
  // The packed weights; null until BindConstants packs them.
  std::shared_ptr<const AllWeights> weights_;
};

}  // namespace onnxd
