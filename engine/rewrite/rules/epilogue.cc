#include "engine/rewrite/rules/epilogue.h"

#include "engine/ops/common/epilogue.h"
#include "engine/ops/elementwise/elementwise.h"

namespace onnxd {
namespace {

Pattern Fusable(const Capture& result, NodeFilter filter) {
  return result.If([filter](const GraphEditor& graph, ValueId value) {
    return FusableProducer(graph, value, filter) != nullptr;
  });
}

}  // namespace

const Node* FusableProducer(const GraphEditor& graph, ValueId value, NodeFilter filter) {
  const Node* node = graph.Producer(value);
  if (node == nullptr || graph.UseCount(value) != 1 || !filter(*node)) return nullptr;
  const auto* op = node->As<EpilogueOperator>();
  const ValueInfo& info = graph.info(value);
  const bool fusable =
      op != nullptr && !op->HasActivation() && info.dtype == DType::kFloat32 && info.has_rank;
  return fusable ? node : nullptr;
}

Rewrite FuseResidual(NodeFilter filter) {
  const Capture result("result");
  const Capture residual("residual", DType::kFloat32);
  const Pattern fusable = Fusable(result, filter);
  return {
      .name = "fuse-residual",
      .pattern = AnyOf({Op("Add", fusable, residual), Op("Sum", fusable, residual)}),
      .replace =
          [result, residual](const Match& match, GraphPatch& patch) {
            if (match.root().inputs.size() != 2) return kNoValue;
            Node fused = *match.node(result);
            return match.node(result)->As<EpilogueOperator>()->FuseResidual(match.graph().graph(),
                                                                            match[residual], fused)
                       ? patch.AddNode(std::move(fused))[0]
                       : kNoValue;
          },
  };
}

Rewrite FuseActivation(NodeFilter filter) {
  const Capture result("result");
  return {
      .name = "fuse-activation",
      .pattern = Op("", Fusable(result, filter)),
      .replace =
          [result](const Match& match, GraphPatch& patch) {
            const std::optional<simd::Activation> activation =
                ActivationOf(match.root(), match.graph().graph());
            if (!activation) return kNoValue;
            Node fused = *match.node(result);
            return match.node(result)->As<EpilogueOperator>()->FuseActivation(*activation, fused)
                       ? patch.AddNode(std::move(fused))[0]
                       : kNoValue;
          },
  };
}

}  // namespace onnxd
