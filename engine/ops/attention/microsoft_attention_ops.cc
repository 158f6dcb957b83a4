// com.microsoft's Attention, which projects its input to queries, keys and values with one matrix.
#include <algorithm>
#include <cmath>

#include "engine/graph/operator_registry.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/ops/attention/masked_attention.h"
#include "engine/ops/attention/rotary.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

using enum DType;

// Half 0 (the keys) or half 1 (the values) of a past or a present; null if `cache` is null.
Tensor HalfOf(const Tensor& cache, int64_t half) {
  return cache ? cache.View(Dims(cache.shape()).subspan(1), half * cache.size() / 2) : cache;
}

// The cosines and then the sines of GPT-NeoX's angles, for `tokens` positions from `first` on.
absl::StatusOr<Tensor> NeoxAngles(int64_t first, int64_t tokens, int64_t pairs) {
  constexpr double kBase = 10000;
  ASSIGN_OR_RETURN(Tensor tables, Tensor::Allocate(kFloat32, Shape{2, tokens, pairs}));
  float* cosines = tables.mutable_data<float>();
  float* sines = cosines + tokens * pairs;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double frequency =
        std::pow(kBase, -static_cast<double>(pair) / static_cast<double>(pairs));
    for (int64_t token = 0; token < tokens; ++token) {
      const double angle = static_cast<double>(first + token) * frequency;
      cosines[token * pairs + pair] = static_cast<float>(std::cos(angle));
      sines[token * pairs + pair] = static_cast<float>(std::sin(angle));
    }
  }
  return tables;
}

class ProjectingAttention final : public MaskedAttention {
 public:
  explicit ProjectingAttention(NodeReader& node)
      : MaskedAttention(node, CommonInputsOf(node), node.Bool("unidirectional", false)),
        widths_(node.Ints("qkv_hidden_sizes")),
        rotates_(node.Bool("do_rotary", false)),
        rotated_(node.Int("rotary_embedding_dim", 0)) {
    const auto is_size = [](int64_t width) { return width > 0 && width <= kMaxElements; };
    if (!widths_.empty() && (widths_.size() != 3 || !std::ranges::all_of(widths_, is_size))) {
      node.Refuse(Invalid("qkv_hidden_sizes must be three positive sizes"));
    }
    if (rotates_ && rotated_ < 0)
      node.Refuse(Invalid("rotary_embedding_dim is negative: %d", rotated_));
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(ctx, kFloat32, {kWeights, kBias, kPast}));
    ASSIGN_OR_RETURN(const MultiHead heads, Measure(ctx));
    ctx.set_output_shape(0, heads.Output().shape());
    Shape present = heads.PresentKeyShape();
    present.insert(present.begin(), 2);
    ctx.set_output_shape(1, present);
    if (ctx.has_output(1) && SurelyDiffer(heads.key().head_size, heads.value().head_size)) {
      return Invalid("keys and values of different sizes cannot share the present output");
    }
    return rotates_ ? CheckRotatedSize(RotatedSize(heads), heads.key().head_size)
                    : absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const MultiHead planned = *Measure(ctx);
    Kernel kernel = [this, planned,
                     width = ctx.input(kWeights).dim(1)](RunContext& run) -> absl::Status {
      ASSIGN_OR_RETURN(const MultiHead heads, MeasureRun(planned, run));
      ASSIGN_OR_RETURN(Tensor projected, Project(width, run));
      if (rotates_) RETURN_IF_ERROR(RotateInPlace(heads, projected, run.parallel()));
      const float* qkv = projected.data<float>();
      const Tensor past = OptionalInput(run, kPast);
      const Tensor present = OptionalOutput(run, 1);
      return Attend(heads,
                    {.query = heads.query().Over(qkv),
                     .key = heads.key().Over(qkv),
                     .value = heads.value().Over(qkv)},
                    {HalfOf(past, 0), HalfOf(past, 1), HalfOf(present, 0), HalfOf(present, 1)},
                    run);
    };
    return std::move(kernel).WithScratch(
        simd::AttentionScratchBytes(planned.sizes(), ctx.workers()));
  }

  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override {
    const Tensor* weights = node.constant(kWeights);
    if (weights == nullptr || weights->dtype() != kFloat32 || weights->rank() != 2)
      return Binding{};
    auto bound = std::make_shared<ProjectingAttention>(*this);
    ASSIGN_OR_RETURN(bound->weights_, Pack(*weights));
    return Binding{bound, {kWeights}};
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const override {
    return output == 0 && !ctx.has_input(kPast) ? BatchAxisWith(ctx, {kInput}) : std::nullopt;
  }

  double Flops(const NodeInfo& node) const override {
    return MaskedAttention::Flops(node) + 2.0 * static_cast<double>(node.input(kInput).size()) *
                                              static_cast<double>(node.input(kWeights).dim(1));
  }

 private:
  enum Input : uint8_t { kInput, kWeights, kBias, kMask, kPast, kAttentionBias, kPastLength };

  static CommonInputs CommonInputsOf(NodeReader& node) {
    const bool shared = node.Bool("past_present_share_buffer", false) && node.has_input(kPast);
    return {kMask, kAttentionBias, shared ? std::optional<int>(kPastLength) : std::nullopt};
  }

  static absl::StatusOr<simd::PackedWeights> Pack(const Tensor& weights) {
    return simd::PackedWeights::Pack(
        {weights.data<float>(), weights.dim(0), weights.dim(1), weights.dim(1), 1});
  }

  absl::StatusOr<MultiHead> MeasureOperands(const NodeInfo& node) const override {
    RETURN_IF_ERROR(CheckInputShape(node, kInput, "the input", Shape(3, kUnknown)));
    const ValueInfo& x = node.input(kInput);
    RETURN_IF_ERROR(CheckInputShape(node, kWeights, "the weights", Shape{x.dim(2), kUnknown}));
    const int64_t total = node.input(kWeights).dim(1);
    RETURN_IF_ERROR(CheckInputShape(node, kBias, "the bias", Shape{total}));
    const std::vector<int64_t> widths =
        widths_.empty() ? std::vector(3, IsKnown(total) ? total / 3 : kUnknown) : widths_;
    if (IsKnown(total) && widths[0] + widths[1] + widths[2] != total) {
      return Invalid("the weights' %d columns are not those of a query, a key and a value", total);
    }
    std::array<Heads, 3> parts;
    int64_t offset = 0;
    for (int i = 0; i < 3; ++i) {
      ASSIGN_OR_RETURN(
          parts[i], Heads::Of("a projection", Shape{x.dim(0), x.dim(1), widths[i]}, head_count()));
      parts[i].packing = {offset, parts[i].head_size, total};
      offset = AddSizes(offset, widths[i]);
    }
    RETURN_IF_ERROR(
        CheckInputShape(node, kPast, "the past", Shape{2, kUnknown, kUnknown, kUnknown, kUnknown}));
    std::optional<Dims> past = OptionalShape(node, kPast);
    if (past) past = past->subspan(1);
    return MultiHead::Of(parts[0], parts[1], parts[2], past, past);
  }

  // Each token's query, key and value, one after the other.
  absl::StatusOr<Tensor> Project(int64_t width, RunContext& run) const {
    const Tensor& x = run.input_tensor(kInput);
    ASSIGN_OR_RETURN(Tensor projected,
                     Tensor::Allocate(kFloat32, Shape{x.dim(0), x.dim(1), width}));
    ASSIGN_OR_RETURN(const simd::PackedWeights weights,
                     weights_ ? *weights_ : Pack(run.input_tensor(kWeights)));
    simd::Gemm({.rows = x.dim(0) * x.dim(1),
                .a = x.data<float>(),
                .a_stride = x.dim(2),
                .b = weights,
                .c = projected.mutable_data<float>(),
                .c_stride = width,
                .epilogue = {.bias = run.input<float>(kBias)}},
               run.parallel());
    return projected;
  }

  int64_t RotatedSize(const MultiHead& heads) const {
    return rotated_ != 0 ? rotated_ : heads.key().head_size;
  }

  absl::Status RotateInPlace(const MultiHead& heads, Tensor& projected, Parallel& parallel) const {
    const int64_t tokens = heads.query().tokens;
    const int64_t pairs = RotatedSize(heads) / 2;
    ASSIGN_OR_RETURN(const Tensor angles, NeoxAngles(heads.past_length(), tokens, pairs));
    const RotaryTables tables = {angles.data<float>(), angles.data<float>() + tokens * pairs,
                                 tokens, pairs, /*interleaved=*/false};
    for (const Heads& part : {heads.query(), heads.key()}) {
      RETURN_IF_ERROR(Rotate(
          part, part.Over(projected.data<float>()), tables,
          [](int64_t /*sample*/, int64_t token) { return token; },
          part.Over(projected.mutable_data<float>()), parallel));
    }
    return absl::OkStatus();
  }

  std::vector<int64_t> widths_;
  bool rotates_;
  // The number of rotated elements per head; 0 means the whole head.
  int64_t rotated_;
  std::optional<simd::PackedWeights> weights_;
};

}  // namespace

void RegisterMicrosoftAttentionOps(OperatorRegistry& ops) {
  ops.Add({.name = "Attention",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 2,
           .max_inputs = 7,
           .max_outputs = 2,
           .make = FromNode<ProjectingAttention>});
}

}  // namespace onnxd
