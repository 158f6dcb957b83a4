// What elementwise operators share, and how rewrites recognise them.
#pragma once

#include <optional>
#include <span>

#include "engine/graph/graph.h"
#include "engine/graph/node_reader.h"
#include "engine/kernels/elementwise/activation.h"

namespace onnxd {

// What a size rule gives when it can tell nothing.
inline constexpr ValueInfo::Element kUnknownElement = {kUnknown, false};

// An operator with one output, each element of which depends only on the inputs' elements at the
// same position, after NumPy's broadcasting. So it gives the same result in any order of the axes.
class Elementwise : public Operator {
 public:
  // The output has the shape of all the inputs, broadcast together.
  absl::Status Infer(InferContext& ctx) const override;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override;

  // The node as an activation of its float32 input 0, or nullopt if a kernel's epilogue cannot
  // compute it.
  virtual std::optional<simd::Activation> AsActivation(const NodeInfo& node) const;

 protected:
  using Element = ValueInfo::Element;

  // For operators used in shape arithmetic: computes one element of a short integer or bool output
  // from those of the inputs, any of which may be a symbol.
  using SizeRule = Element (*)(std::span<const Element> operands);
  virtual SizeRule size_rule() const { return nullptr; }

  // Lets the output reuse the buffer of an input that is not broadcast.
  static Kernel InPlace(Kernel kernel, const NodeInfo& node);
};

// Returns nullopt unless the node is an activation of its input 0, which is float32.
std::optional<simd::Activation> ActivationOf(const Node& node, const Graph& graph);

// Returns an operator that applies `activation`.
OperatorPtr MakeActivationOperator(const simd::Activation& activation);
Kernel ActivationKernel(const simd::Activation& activation);

// Before opset 7, input 1 could be aligned with input 0 starting at a given axis, rather than at
// the trailing axes. This reads the attributes that say so, and wraps `op` if need be.
OperatorPtr WithLegacyBroadcast(NodeReader& node, OperatorPtr op);
OperatorPtr AlignedAtAxis(int64_t axis, OperatorPtr op);

}  // namespace onnxd
