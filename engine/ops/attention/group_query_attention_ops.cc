// com.microsoft's GroupQueryAttention: a decoder's self-attention, in which each sample of the
// batch has its own length. The past either grows from step to step, or has a fixed capacity.
#include <algorithm>
#include <array>
#include <cmath>

#include "engine/graph/operator_registry.h"
#include "engine/ops/attention/grouped_qkv.h"
#include "engine/ops/attention/kv_cache.h"
#include "engine/ops/attention/quantized_cache.h"
#include "engine/ops/attention/sequences.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

using enum DType;
using enum GroupedQkv::Input;

// The inputs after GroupedQkv's.
constexpr int kLastPositions = 5;
constexpr int kLongest = 6;
constexpr int kCosines = 7;
constexpr int kPositions = 9;
constexpr int kAttentionBias = 10;
constexpr int kSinks = 11;
constexpr int kKeyScales = 12;
constexpr int kValueScales = 13;
constexpr int kQueryNormWeights = 14;
constexpr int kKeyNormWeights = 15;
constexpr int kValidQueries = 16;

constexpr int kScoresOutput = 3;

enum class Scales : uint8_t { kNone, kPerTensor, kPerChannel };

Scales ReadScales(NodeReader& node, std::string_view name) {
  return node.Choice<Scales>(name, {{"NONE", Scales::kNone},
                                    {"PER_TENSOR", Scales::kPerTensor},
                                    {"PER_CHANNEL", Scales::kPerChannel}});
}

absl::StatusOr<Operand> RmsNormalized(const Operand& operand, const float* weights, float epsilon,
                                      Parallel& parallel) {
  const int64_t size = operand.sizes.head_size;
  return MapHeads(operand, parallel, [&](int64_t /*head*/, const float* in, float* out) {
    float squares = 0;
    for (int64_t i = 0; i < size; ++i) squares += in[i] * in[i];
    const float factor = 1 / std::sqrt(squares / static_cast<float>(size) + epsilon);
    for (int64_t i = 0; i < size; ++i) out[i] = in[i] * factor * weights[i];
  });
}

class GroupQueryAttention final : public Operator {
 public:
  explicit GroupQueryAttention(NodeReader& node)
      : qkv_(node, kCosines), smooth_softmax_(node.Int("smooth_softmax", 0) == 1) {
    if (!node.has_input(kLastPositions) || !node.has_input(kLongest))
      node.Refuse(Invalid("the inputs seqlens_k and total_sequence_length are required"));
    options_.scale = node.Float("scale", 0);
    options_.softcap = node.Float("softcap", 0);
    ReadWindow(node);
    ReadScoresOutput(node);
    ReadQuantization(node);
    const float epsilon = node.Float("qk_norm_epsilon", 1e-6f);
    query_epsilon_ = node.Float("q_norm_epsilon", epsilon);
    key_epsilon_ = node.Float("k_norm_epsilon", epsilon);
    if (node.has_input(kQueryNormWeights) != node.has_input(kKeyNormWeights))
      node.Refuse(Invalid("q_norm_weight and k_norm_weight must be given together"));
  }

  DType OutputType(const NodeInfo& node, int output) const override {
    const bool is_cache = output == 1 || output == 2;
    return is_cache && bits_ != 0 ? CacheQuantizer::StoredType(bits_) : node.input(kQuery).dtype;
  }

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const MultiHead heads, Measure(ctx));
    RETURN_IF_ERROR(CheckCache(ctx, heads));
    RETURN_IF_ERROR(CheckOtherInputs(ctx, heads.query()));
    const int64_t longest = KnownLength(ctx, kLongest);
    const Shape scores = {heads.query().batch, heads.query().heads, heads.query().tokens, longest};
    if (ctx.has_input(kAttentionBias))
      RETURN_IF_ERROR(CheckBroadcastsTo("attention_bias", ctx.input(kAttentionBias).shape, scores));
    int64_t capacity = heads.past_length();
    if (cache_window_ == 0)
      capacity = IsKnown(capacity) && IsKnown(longest) ? std::max(capacity, longest) : kUnknown;
    ctx.set_output_shape(0, heads.Output().shape());
    ctx.set_output_shape(1, CacheShape(heads.key(), capacity));
    ctx.set_output_shape(2, CacheShape(heads.value(), capacity));
    ctx.set_output_shape(kScoresOutput, scores);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const MultiHead heads = *Measure(ctx);
    Kernel kernel = [this, heads](RunContext& run) { return Run(heads, run); };
    return std::move(kernel).WithScratch(simd::AttentionScratchBytes(heads.sizes(), ctx.workers()));
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    // The first sample's position ids may apply to every sample.
    if (ctx.has_input(kPositions)) return std::nullopt;
    return LeadingBatchAxis(
        ctx, {kQuery, kKey, kValue, kPastKey, kPastValue, kLastPositions, kValidQueries,
              IsPerSample(ctx, kAttentionBias) ? kAttentionBias : 0});
  }

  double Flops(const NodeInfo& node) const override { return Measure(node)->Flops(); }

 private:
  void ReadWindow(NodeReader& node) {
    const bool causal = node.Bool("causal", true);
    if (causal) options_.right_window = 0;
    // The window includes the query's own position.
    const int64_t window = std::min(node.Int("local_window_size", -1), kMaxElements);
    if (window >= 0) options_.left_window = window - 1;
    if (window >= 0 && !causal) node.Refuse(Invalid("local_window_size needs causal to be 1"));
    if (!node.Bool("sliding_window_cache", false)) return;
    cache_window_ = window;
    if (window <= 0 || !node.has_input(kPastKey))
      node.Refuse(Invalid("sliding_window_cache needs a past and a positive local_window_size"));
  }

  void ReadScoresOutput(NodeReader& node) {
    const int64_t mode = node.Int("qk_output", 0);
    options_.scores = {
        .stage = mode == 1 ? simd::ScoreStage::kMasked : simd::ScoreStage::kNormalized,
        .hidden = 0};
    if (!node.has_output(kScoresOutput)) return;
    if (mode != 1 && mode != 2)
      node.Refuse(Invalid("output_qk needs qk_output to be 1 or 2, but it is %d", mode));
    if (cache_window_ != 0)
      node.Refuse(Unsupported("output_qk cannot be combined with sliding_window_cache"));
  }

  void ReadQuantization(NodeReader& node) {
    scales_ = {ReadScales(node, "k_quant_type"), ReadScales(node, "v_quant_type")};
    const int64_t bits = node.Int("kv_cache_bit_width", 0);
    if (scales_[0] == Scales::kNone && scales_[1] == Scales::kNone) return;
    if (scales_[0] == Scales::kNone || scales_[1] == Scales::kNone)
      node.Refuse(Unsupported("the keys and the values must both be quantized, or neither"));
    if (!node.has_input(kKeyScales) || !node.has_input(kValueScales))
      node.Refuse(Invalid("a quantized cache needs the inputs k_scale and v_scale"));
    if (bits != 4 && bits != 8)
      return node.Refuse(Invalid("kv_cache_bit_width must be 4 or 8, but is %d", bits));
    bits_ = bits;
  }

  int64_t NumbersPerElement() const { return bits_ == 4 ? 2 : 1; }
  DType CacheType() const { return bits_ != 0 ? CacheQuantizer::StoredType(bits_) : kFloat32; }
  Shape CacheShape(const Heads& sizes, int64_t capacity) const {
    return {sizes.batch, sizes.heads, capacity,
            IsKnown(sizes.head_size) ? sizes.head_size / NumbersPerElement() : kUnknown};
  }

  absl::StatusOr<MultiHead> Measure(const NodeInfo& node) const {
    return qkv_.Measure(node, NumbersPerElement());
  }

  absl::Status CheckCache(const NodeInfo& node, const MultiHead& heads) const {
    RETURN_IF_ERROR(CheckInputTypes(node, CacheType(), {kPastKey, kPastValue}));
    if (heads.key().tokens != 0 && SurelyDiffer(heads.key().tokens, heads.query().tokens)) {
      return Invalid("the key must have the query's %d tokens or none, but has %d",
                     heads.query().tokens, heads.key().tokens);
    }
    if (IsKnown(heads.past_length()) && heads.past_length() < cache_window_) {
      return Invalid("a cache of %d tokens cannot hold a window of %d", heads.past_length(),
                     cache_window_);
    }
    for (int i = 0; i < 2 && bits_ != 0; ++i) {
      const Heads& sizes = i == 0 ? heads.key() : heads.value();
      if (IsKnown(sizes.head_size) && sizes.head_size % NumbersPerElement() != 0)
        return Unsupported("a 4-bit cache needs an even head size, but it is %d", sizes.head_size);
      RETURN_IF_ERROR(CheckInputTypes(node, kFloat32, {kKeyScales + i}));
      const int64_t count = scales_[i] == Scales::kPerChannel ? sizes.hidden_size() : 1;
      if (const int64_t given = node.input(kKeyScales + i).size(); SurelyDiffer(given, count)) {
        return Invalid("%s must hold %d numbers, but holds %d", i == 0 ? "k_scale" : "v_scale",
                       count, given);
      }
    }
    return absl::OkStatus();
  }

  static absl::Status CheckOtherInputs(const NodeInfo& node, const Heads& query) {
    RETURN_IF_ERROR(CheckInputTypes(node, kInt32, {kLastPositions, kLongest, kValidQueries}));
    RETURN_IF_ERROR(CheckInputTypes(node, kInt64, {kPositions}));
    RETURN_IF_ERROR(CheckInputTypes(node, kFloat32,
                                    {kAttentionBias, kSinks, kQueryNormWeights, kKeyNormWeights}));
    // Exporters write both [batch] and [batch, 1].
    if (SurelyDiffer(node.input(kLastPositions).size(), query.batch)) {
      return Invalid("seqlens_k must hold a number for each of %d samples, but has shape %s",
                     query.batch, ShapeString(node.input(kLastPositions).shape));
    }
    RETURN_IF_ERROR(CheckOneElement(node, kLongest, "total_sequence_length"));
    RETURN_IF_ERROR(CheckInputShape(node, kValidQueries, "query_seqlens", Shape{query.batch}));
    RETURN_IF_ERROR(
        CheckInputShape(node, kPositions, "position_ids", Shape{query.batch, query.tokens}));
    RETURN_IF_ERROR(CheckInputShape(node, kSinks, "head_sink", Shape{query.heads}));
    RETURN_IF_ERROR(
        CheckInputShape(node, kQueryNormWeights, "q_norm_weight", Shape{query.head_size}));
    return CheckInputShape(node, kKeyNormWeights, "k_norm_weight", Shape{query.head_size});
  }

  // Fills the present keys (`which` is 0) or values (1), and returns what the queries attend to.
  absl::StatusOr<Operand> Extend(int which, const Operand& added, const MultiHead& heads,
                                 const Sequences& sequences, RunContext& run) const {
    Tensor present = OptionalOutput(run, 1 + which);
    Tensor all = present;
    if (!present || cache_window_ != 0) {
      ASSIGN_OR_RETURN(all,
                       Tensor::Allocate(CacheType(), CacheShape(added.sizes, heads.capacity())));
    }
    const CacheQuantizer quantizer(bits_, OptionalInput(run, kKeyScales + which));
    simd::HeadArray<const std::byte> tokens = AsBytes(added.array());
    Tensor quantized;
    if (bits_ != 0) {
      ASSIGN_OR_RETURN(quantized, quantizer.Quantize(added, run.parallel()));
      tokens = BroadcastHeads<std::byte>(quantized);
    }
    UpdateCache(
        OptionalInput(run, kPastKey + which), tokens,
        [&](int64_t sample) { return sequences.Append(sample); }, all, run.parallel());
    if (present && cache_window_ != 0) {
      UpdateCache(
          all, {}, [&](int64_t sample) { return sequences.Evict(sample); }, present,
          run.parallel());
    }
    if (bits_ != 0) {
      ASSIGN_OR_RETURN(all, quantizer.Dequantize(all, run.parallel()));
    }
    return Operand{added.sizes.Cached(all.dim(2)), all};
  }

  absl::StatusOr<GroupedQkv::Operands> ReadOperands(const MultiHead& heads,
                                                    const Sequences& sequences,
                                                    RunContext& run) const {
    GroupedQkv::Operands qkv = GroupedQkv::Read(heads, run);
    if (run.has_input(kQueryNormWeights)) {
      ASSIGN_OR_RETURN(qkv.query, RmsNormalized(qkv.query, run.input<float>(kQueryNormWeights),
                                                query_epsilon_, run.parallel()));
      ASSIGN_OR_RETURN(qkv.key, RmsNormalized(qkv.key, run.input<float>(kKeyNormWeights),
                                              key_epsilon_, run.parallel()));
    }
    RETURN_IF_ERROR(qkv_.Rotate(qkv, sequences, run));
    ASSIGN_OR_RETURN(qkv.key, Extend(0, qkv.key, heads, sequences, run));
    ASSIGN_OR_RETURN(qkv.value, Extend(1, qkv.value, heads, sequences, run));
    return qkv;
  }

  absl::Status Run(const MultiHead& heads, RunContext& run) const {
    const int64_t longest = *run.input<int32_t>(kLongest);
    ASSIGN_OR_RETURN(const Sequences sequences,
                     Sequences::Of(heads, {.name = "seqlens_k",
                                           .lengths = run.input<int32_t>(kLastPositions),
                                           .length_offset = 1,
                                           .longest = longest,
                                           .valid_queries = run.input<int32_t>(kValidQueries),
                                           .position_ids = run.input<int64_t>(kPositions),
                                           .cache_window = cache_window_}));
    ASSIGN_OR_RETURN(const GroupedQkv::Operands qkv, ReadOperands(heads, sequences, run));

    simd::AttentionArgs args = options_;
    args.query = qkv.query.array();
    args.key = qkv.key.array();
    args.value = qkv.value.array();
    args.extent = [&](int64_t sample) { return sequences.Extent(sample); };
    args.scores.data = run.output<float>(kScoresOutput);
    args.scores.keys = longest;
    if (run.has_input(kAttentionBias)) {
      const Tensor& bias = run.input_tensor(kAttentionBias);
      const Shape scores = {kUnknown, kUnknown, kUnknown, longest};
      RETURN_IF_ERROR(CheckBroadcastsTo("attention_bias", bias.shape(), scores));
      args.masks.push_back({.bias = BroadcastHeads<float>(bias)});
    }
    // A smooth softmax is one with a sink of 0.
    Tensor sinks = OptionalInput(run, kSinks);
    if (!sinks && smooth_softmax_) {
      ASSIGN_OR_RETURN(sinks, Tensor::Zeros(kFloat32, Shape{heads.query().heads}));
    }
    args.sinks = sinks.data<float>();
    heads.Attend(args, run);
    return absl::OkStatus();
  }

  GroupedQkv qkv_;
  bool smooth_softmax_;
  simd::AttentionArgs options_ = {};
  // With sliding_window_cache, the tokens that the cache must keep. Otherwise 0.
  int64_t cache_window_ = 0;
  // The bit width of a quantized cache; 0 if the cache is not quantized.
  int64_t bits_ = 0;
  // The kind of scales used for the keys and for the values.
  std::array<Scales, 2> scales_ = {};
  float query_epsilon_;
  float key_epsilon_;
};

}  // namespace

void RegisterGroupQueryAttentionOps(OperatorRegistry& ops) {
  ops.Add({.name = "GroupQueryAttention",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .max_inputs = 17,
           .max_outputs = 4,
           .make = FromNode<GroupQueryAttention>,
           .note = "A quantized cache is int8 or int4, not float8."});
}

}  // namespace onnxd
