#pragma once

#include <string_view>
#include <vector>

#include "engine/graph/attributes.h"
#include "engine/graph/operator.h"

namespace onnxd {

// An operator that is defined as a float32 one, with its operands dequantized and its result
// quantized: QLinearAdd and the like. A rewrite replaces it with those parts.
class BetweenQuantizers final : public Operator {
 public:
  static constexpr int kNone = 1 << 30;

  // Positions among the node's inputs. An operand with no scale is passed as it is.
  struct Operand {
    int value;
    int scale = kNone;
    int zero = kNone;
    // Whether the value is a matrix that may have a scale for each column. Otherwise it has a
    // single scale.
    bool per_column = false;
  };

  struct Parts {
    std::string_view type;
    std::string_view domain;
    int version;
    Attributes attributes;
    std::vector<Operand> operands;
    // The quantization of output 0. Its `value` is the input whose element type the output takes.
    Operand result;
  };

  // Finds the float32 operator among the built-in ones.
  static OperatorOr Make(Parts parts, const NodeInfo& node);

  BetweenQuantizers(Parts parts, OperatorPtr inner)
      : parts_(std::move(parts)), inner_(std::move(inner)) {}

  const Parts& parts() const { return parts_; }
  const OperatorPtr& inner() const { return inner_; }

  DType OutputType(const NodeInfo& node, int output) const override;
  // The scales' types must be checked before the rewrite, whose replacement nodes assume that they
  // are float32.
  bool InfersWithoutRanks() const override { return true; }
  absl::Status Infer(InferContext& ctx) const override;
  Kernel Prepare(const PrepareContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;

 private:
  absl::Status Run(RunContext& run) const;

  Parts parts_;
  OperatorPtr inner_;
};

}  // namespace onnxd
