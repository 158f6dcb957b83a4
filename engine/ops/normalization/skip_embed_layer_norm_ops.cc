// The layer normalizations that ONNX Runtime's transformer optimizer fuses with what feeds them.
#include <algorithm>

#include "engine/graph/operator_registry.h"
#include "engine/ops/attention/heads.h"
#include "engine/ops/elementwise/broadcast_loop.h"
#include "engine/ops/normalization/layer_norm.h"
#include "engine/ops/reduction/reduction.h"

namespace onnxd {
namespace {

using enum DType;

constexpr float kDefaultEpsilon = 1e-12f;

void AddRows(const float* a, const float* b, int64_t size, float* sum) {
  simd::Binary(simd::BinaryKind::kAdd, {{{{a, 0, 1}, {b, 0, 1}}}, sum, 1, size});
}

// Normalizes input + skip + bias.
class SkipLayerNorm final : public Operator {
 public:
  SkipLayerNorm(bool centered, NodeReader& node)
      : centered_(centered), epsilon_(node.Float("epsilon", kDefaultEpsilon)) {}

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(ctx, kFloat32, {1, 2, 3, 4}));
    const ValueInfo& x = ctx.input(0);
    if (x.rank() == 0) return Invalid("the input must have at least one axis");
    RETURN_IF_ERROR(CheckBroadcastsTo("skip", ctx.input(1).shape, x.shape));
    for (const int i : {2, 3, 4}) {
      RETURN_IF_ERROR(CheckInputShape(ctx, i, "a scale or bias", Shape{x.dim(-1)}));
    }
    Shape statistics = x.shape;
    statistics.back() = 1;
    for (const int i : {0, 3}) ctx.set_output_shape(i, x.shape);
    for (const int i : {1, 2}) ctx.set_output_shape(i, statistics);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const ValueInfo& x = ctx.input(0);
    return [this, loop = BroadcastLoop(x, {x, ctx.input(1)}),
            split = SplitAt(x.shape, x.rank() - 1)](RunContext& run) {
      float* out = run.output<float>(0);
      float* sums = run.has_output(3) ? run.output<float>(3) : out;
      const float* bias = run.input<float>(centered_ ? 4 : 3);
      loop.Run(simd::BinaryKind::kAdd, run.input<float>(0), run.input<float>(1), sums,
               run.parallel());
      ForEachLine(split, run.parallel(), [&](int64_t row, int64_t first) {
        if (bias != nullptr) AddRows(sums + first, bias, split.size, sums + first);
        auto rescaling = Standardizing(sums + first, split.size, centered_, epsilon_);
        rescaling.scale = run.input<float>(2);
        rescaling.bias = centered_ ? run.input<float>(3) : nullptr;
        Rescale(sums + first, split.size, rescaling, out + first);
        if (run.has_output(1)) run.output<float>(1)[row] = rescaling.mean;
        if (run.has_output(2)) run.output<float>(2)[row] = rescaling.factor;
      });
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> axis = ctx.BroadcastBatchAxis();
    return axis && *axis < ctx.input(0).rank() - 1 ? axis : std::nullopt;
  }

 private:
  bool centered_;
  float epsilon_;
};

// Normalizes the sum of a token's word, position and segment embeddings.
class EmbedLayerNorm final : public Operator {
 public:
  explicit EmbedLayerNorm(NodeReader& node) : epsilon_(node.Float("epsilon", kDefaultEpsilon)) {
    node.Ignore("mask_index_type");
    for (const int i : {kWords, kPositions, kScale, kBias}) {
      if (!node.has_input(i)) node.Refuse(Invalid("input %d is required", i));
    }
    if (node.has_input(kSegmentIds) != node.has_input(kSegments)) {
      node.Refuse(Invalid("segment_ids and segment_embedding must be given together"));
    }
  }

  DType OutputType(const NodeInfo& /*node*/, int output) const override {
    return output == 1 ? kInt32 : kFloat32;
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(ctx, kInt32, {kWordIds, kSegmentIds, kMask, kPositionIds}));
    RETURN_IF_ERROR(CheckInputTypes(ctx, kFloat32, {kPositions, kSegments, kScale, kBias}));
    RETURN_IF_ERROR(CheckInputShape(ctx, kWordIds, "input_ids", Shape(2, kUnknown)));
    RETURN_IF_ERROR(CheckInputShape(ctx, kWords, "word_embedding", Shape(2, kUnknown)));
    const Shape& tokens = ctx.input(kWordIds).shape;
    const int64_t width = ctx.input(kWords).dim(1);
    RETURN_IF_ERROR(CheckInputShape(ctx, kSegmentIds, "segment_ids", tokens));
    RETURN_IF_ERROR(CheckInputShape(ctx, kMask, "the mask", tokens));
    RETURN_IF_ERROR(CheckInputShape(ctx, kPositionIds, "position_ids", Shape{kUnknown, tokens[1]}));
    if (ctx.has_input(kPositionIds)) {
      RETURN_IF_ERROR(CheckBroadcastsTo("position_ids", ctx.input(kPositionIds).shape, tokens));
    }
    RETURN_IF_ERROR(CheckInputShape(ctx, kPositions, "position_embedding", Shape{kUnknown, width}));
    RETURN_IF_ERROR(CheckInputShape(ctx, kSegments, "segment_embedding", Shape{kUnknown, width}));
    RETURN_IF_ERROR(CheckInputShape(ctx, kScale, "gamma", Shape{width}));
    RETURN_IF_ERROR(CheckInputShape(ctx, kBias, "beta", Shape{width}));
    for (const int i : {0, 2}) ctx.set_output_shape(i, Shape{tokens[0], tokens[1], width});
    ctx.set_output_shape(1, Shape{tokens[0]});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) -> absl::Status {
      const int64_t width = run.input_tensor(kWords).dim(1);
      for (int64_t token = 0; token < run.input_tensor(kWordIds).size(); ++token) {
        float* out = run.output<float>(0) + token * width;
        float* sum = run.has_output(2) ? run.output<float>(2) + token * width : out;
        ASSIGN_OR_RETURN(const float* word, LookUp(run, kWords, kWordIds, token));
        ASSIGN_OR_RETURN(const float* position, LookUp(run, kPositions, kPositionIds, token));
        AddRows(word, position, width, sum);
        if (run.has_input(kSegments)) {
          ASSIGN_OR_RETURN(const float* segment, LookUp(run, kSegments, kSegmentIds, token));
          AddRows(sum, segment, width, sum);
        }
        auto rescaling = Standardizing(sum, width, true, epsilon_);
        rescaling.scale = run.input<float>(kScale);
        rescaling.bias = run.input<float>(kBias);
        Rescale(sum, width, rescaling, out);
      }
      if (run.has_output(1)) CountUnmasked(run);
      return absl::OkStatus();
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const bool shared_positions =
        ctx.has_input(kPositionIds) && ctx.input(kPositionIds).dim(0) == 1;
    return LeadingBatchAxis(
        ctx, {kWordIds, kSegmentIds, kMask, shared_positions ? kWordIds : kPositionIds});
  }

  enum Input : uint8_t {
    kWordIds,
    kSegmentIds,
    kWords,
    kPositions,
    kSegments,
    kScale,
    kBias,
    kMask,
    kPositionIds
  };

 private:
  // A token's embedding in `table`. With no ids, its position in the sequence is the id.
  static absl::StatusOr<const float*> LookUp(const RunContext& run, int table, int ids,
                                             int64_t token) {
    const Tensor& rows = run.input_tensor(table);
    const int64_t id = run.has_input(ids)
                           ? run.input<int32_t>(ids)[token % run.input_tensor(ids).size()]
                           : token % run.input_tensor(kWordIds).dim(1);
    if (id >= 0 && id < rows.dim(0)) return rows.data<float>() + id * rows.dim(1);
    return Invalid("%s %d is outside [0, %d]",
                   table == kWords      ? "word"
                   : table == kSegments ? "segment"
                                        : "position",
                   id, rows.dim(0) - 1);
  }

  static void CountUnmasked(RunContext& run) {
    const int64_t length = run.has_input(kMask) ? run.input_tensor(kMask).dim(1) : 0;
    const auto* mask = run.input<int32_t>(kMask);
    for (int32_t& count : run.output_tensor(1).mutable_values<int32_t>()) {
      count = static_cast<int32_t>(std::count(mask, mask + length, 1));
      mask += length;
    }
  }

  float epsilon_;
};

template <bool kCentered>
OperatorOr MakeSkipLayerNorm(NodeReader& node) {
  return std::make_shared<SkipLayerNorm>(kCentered, node);
}

}  // namespace

void RegisterSkipEmbedLayerNormOps(OperatorRegistry& ops) {
  ops.Add({.name = "SkipLayerNormalization",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 3,
           .max_inputs = 5,
           .max_outputs = 4,
           .make = MakeSkipLayerNorm<true>});
  ops.Add({.name = "SkipSimplifiedLayerNormalization",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 3,
           .max_inputs = 4,
           .max_outputs = 4,
           .make = MakeSkipLayerNorm<false>});
  ops.Add({.name = "EmbedLayerNormalization",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .typed_input = EmbedLayerNorm::kWords,
           .max_inputs = 9,
           .max_outputs = 3,
           .make = [](NodeReader& node) -> OperatorOr {
             return std::make_shared<EmbedLayerNorm>(node);
           }});
}

}  // namespace onnxd
