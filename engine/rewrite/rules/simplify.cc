#include "engine/rewrite/queries.h"
#include "engine/rewrite/rewrite.h"
#include "engine/rewrite/rules/passes.h"

namespace onnxd {
namespace {

Rewrite DropTimesOne() {
  return {
      .name = "drop-times-one",
      .pattern = AnyOf({Op("Mul"), Op("Div")}),
      .replace =
          [](const Match& match, GraphPatch&) {
            const std::optional<Scaling> scaling = ScalingOf(match.graph(), &match.root());
            return scaling && scaling->factor == 1 ? scaling->operand : kNoValue;
          },
  };
}

// The patch fails, and the Cast stays, unless its input and output have the same type.
Rewrite DropCastToSameType() {
  const Capture x("x");
  return {
      .name = "drop-cast-to-same-type",
      .pattern = Op("Cast", x),
      .replace =
          [x](const Match& match, GraphPatch&) {
            // A saturating cast changes the infinities of an 8-bit float.
            return IsFloat(match.info(x).dtype) && ElementSize(match.info(x).dtype) == 1 ? kNoValue
                                                                                         : match[x];
          },
  };
}

Rewrite DropReshapeToSameShape() {
  const Capture x("x");
  return {
      .name = "drop-reshape-to-same-shape",
      .pattern = AnyOf({Op("Reshape", x), Op("Expand", x)}),
      .replace =
          [x](const Match& match, GraphPatch&) {
            const ValueInfo& result = match.graph().info(match.root().outputs[0]);
            return SurelySame(result, match.info(x)) ? match[x] : kNoValue;
          },
  };
}

Rewrite JoinTransposes() {
  const Capture x("x");
  const Capture inner("inner");
  return {
      .name = "join-transposes",
      .pattern = Op("Transpose", Op("Transpose", x).As(inner)),
      .replace =
          [x, inner](const Match& match, GraphPatch& patch) {
            const std::optional<Shape> first = PermutationOf(match.graph(), match.node(inner));
            std::optional<Shape> both = PermutationOf(match.graph(), &match.root());
            if (!first || !both) return kNoValue;
            for (int64_t& axis : *both) axis = (*first)[axis];
            return patch.Transposed(match[x], *both);
          },
  };
}

// PyTorch's dynamo exporter flattens a batch of matrices to rank 3, transposes it, and restores the
// batch axes.
Rewrite TransposeWithoutFlattening() {
  const Capture x("x");
  const Capture flat("flat");
  const Capture swapped("swapped");
  return {
      .name = "transpose-without-flattening",
      .pattern = Op("Reshape", Op("Transpose", Op("Reshape", x).As(flat)).As(swapped)),
      .replace =
          [=](const Match& match, GraphPatch& patch) {
            Shape shape = match.info(x).shape;
            const int rank = match.info(x).rank();
            const Dims flat_shape = match.info(flat).shape;
            if (rank < 2 || flat_shape.size() < 2 ||
                !SurelySame(Dims(shape).last(2), flat_shape.last(2)) ||
                PermutationOf(match.graph(), match.node(swapped)) !=
                    SwappingLastTwo(std::ssize(flat_shape))) {
              return kNoValue;
            }
            std::swap(shape[rank - 2], shape[rank - 1]);
            if (!SurelySame(shape, match.graph().info(match.root().outputs[0]).shape))
              return kNoValue;
            return patch.Transposed(match[x], SwappingLastTwo(rank));
          },
  };
}

}  // namespace

void Simplify(Graph& graph, const OperatorRegistry& operators) {
  ApplyRewrites(graph, operators,
                {DropTimesOne(), DropCastToSameType(), DropReshapeToSameShape(), JoinTransposes(),
                 TransposeWithoutFlattening()});
}

}  // namespace onnxd
