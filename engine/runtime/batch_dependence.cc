#include "engine/runtime/batch_dependence.h"

#include <algorithm>

namespace onnxd {
namespace {

using Kind = BatchDependence::Kind;
using IndexPattern = BatchDependence::IndexPattern;

// The size that a one-element input holds; kUnknown if it holds anything else.
int64_t SizeIn(const ValueInfo& info) {
  const std::optional<ValueInfo::Elements> sizes = info.Sizes();
  if (!sizes || sizes->size() != 1) return kUnknown;
  return sizes->front().known && sizes->front().value < 0 ? kUnknown : sizes->front().value;
}

// Range(0, n, 1), in a type that holds every sample index.
bool CountsUp(const ProofStep& step) {
  return step.Is("Range") && step.info.input(0).dtype == DType::kInt64 &&
         SizeIn(step.info.input(0)) == 0 && SizeIn(step.info.input(2)) == 1;
}

bool Reshapes(const ProofStep& step) {
  return step.Is("Reshape") || step.Is("Flatten") || step.Is("Squeeze") || step.Is("Unsqueeze");
}

// Every element of the output is one of input 0's, unchanged.
bool KeepsElements(const ProofStep& step) {
  return Reshapes(step) || step.Is("Expand") ||
         (step.Is("Cast") && step.info.output(0).dtype == DType::kInt64);
}

int64_t IntAttribute(const Node& node, std::string_view name) {
  const auto* value = FindAttribute<int64_t>(node.attributes, name);
  return value == nullptr ? 0 : *value;
}

bool HoldsPositions(const BatchDependence& state, const ValueInfo& info, int64_t extent) {
  if (!info.constant) {
    return state.pattern == IndexPattern::kOffsets && SurelyEqual(state.extent, extent);
  }
  return std::ranges::all_of(info.constant.values<int64_t>(),
                             [=](int64_t position) { return position >= 0 && position < extent; });
}

// Sample indices times a size, or plus positions below that size: indices into a flattened batch.
bool FollowArithmetic(const ProofStep& step, int numbered, BatchDependence& output) {
  const bool multiplies = step.Is("Mul");
  if (!multiplies && !step.Is("Add")) return false;
  const BatchDependence& numbers = step.inputs[numbered];
  const BatchDependence& other = step.inputs[1 - numbered];
  if (numbers.pattern != IndexPattern::kSampleIndices || !numbers.offset_is_zero ||
      other.kind != Kind::kBatchInvariant) {
    return false;
  }
  output.offset_is_zero = multiplies;
  output.extent = multiplies ? SizeIn(step.info.input(1 - numbered)) : numbers.extent;
  if (multiplies) return numbers.extent == 1 && output.extent != kUnknown;
  return HoldsPositions(other, step.info.input(1 - numbered), numbers.extent);
}

bool JoinsCoordinates(const ProofStep& step) {
  if (!step.Is("Concat")) return false;
  const ValueInfo& first = step.info.input(0);
  const int64_t axis = IntAttribute(step.node, "axis");
  return (axis == -1 || axis == first.rank() - 1) && first.dim(-1) == 1 &&
         step.inputs[0].pattern == IndexPattern::kSampleIndices && step.inputs[0].extent == 1 &&
         std::ranges::none_of(step.inputs.subspan(1), &BatchDependence::holds_sample_indices);
}

int64_t BlockSize(const ProofStep& step, int axis) {
  const ValueInfo& output = step.info.output(0);
  if (output.dim(axis) == step.batch_symbol) return 1;
  const BatchDependence& input = step.inputs[0];
  if (!Reshapes(step) || ElementCount(Dims(output.shape).subspan(axis + 1)) != 1) return kUnknown;
  return MultiplySizes(input.block,
                       ElementCount(Dims(step.info.input(0).shape).subspan(input.axis + 1)));
}

}  // namespace

std::optional<BatchDependence> FollowSampleLookup(const ProofStep& step) {
  if (CountsUp(step) && SizeIn(step.info.input(1)) == step.batch_symbol) {
    return BatchDependence{.kind = Kind::kBatched,
                           .axis = 0,
                           .block = 1,
                           .pattern = IndexPattern::kSampleIndices,
                           .origin = &step.node};
  }
  if (!step.Is("Gather") && !step.Is("GatherND")) return std::nullopt;
  const BatchDependence& data = step.inputs[0];
  const BatchDependence& indices = step.inputs[1];
  const IndexPattern wanted =
      step.Is("Gather") ? IndexPattern::kSampleIndices : IndexPattern::kCoordinates;
  const bool finds_own_sample =
      data.axis == 0 && !data.holds_sample_indices() && indices.pattern == wanted &&
      SurelyEqual(data.block, indices.extent) &&
      IntAttribute(step.node, step.Is("Gather") ? "axis" : "batch_dims") == 0;
  if (!finds_own_sample) return std::nullopt;
  return BatchDependence{.kind = Kind::kBatched, .axis = indices.axis, .block = indices.block};
}

void PropagateIndexPattern(const ProofStep& step, BatchDependence& output) {
  if (output.kind == Kind::kBatchInvariant) {
    if (CountsUp(step)) {
      output.pattern = IndexPattern::kOffsets;
      output.extent = step.info.output(0).dim(0);
    } else if (KeepsElements(step) && step.inputs[0].pattern == IndexPattern::kOffsets) {
      output = step.inputs[0];
    }
    return;
  }
  output.block = BlockSize(step, output.axis);
  const auto numbered = std::ranges::find_if(step.inputs, &BatchDependence::holds_sample_indices);
  if (numbered == step.inputs.end()) return;
  if (KeepsElements(step) && step.inputs[0].pattern == IndexPattern::kSampleIndices) {
    output.pattern = IndexPattern::kSampleIndices;
    output.extent = numbered->extent;
    output.offset_is_zero = numbered->offset_is_zero;
  } else if (FollowArithmetic(step, static_cast<int>(numbered - step.inputs.begin()), output)) {
    output.pattern = IndexPattern::kSampleIndices;
  } else if (JoinsCoordinates(step)) {
    output.pattern = IndexPattern::kCoordinates;
  }
}

}  // namespace onnxd
