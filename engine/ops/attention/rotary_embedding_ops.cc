// ONNX's RotaryEmbedding, and com.microsoft's RotaryEmbedding and MRotaryEmbedding.
#include <algorithm>
#include <array>

#include "engine/graph/operator_registry.h"
#include "engine/ops/attention/rotary.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

using enum DType;

// The attributes and the input common to all three operators.
class RotaryOperator : public Operator {
 protected:
  explicit RotaryOperator(NodeReader& node)
      : heads_(node.Int("num_heads", 0)),
        rotated_(node.Int("rotary_embedding_dim", 0)),
        interleaved_(node.Bool("interleaved", false)) {
    if (rotated_ < 0) node.Refuse(Invalid("rotary_embedding_dim is negative: %d", rotated_));
  }

  int64_t head_count() const { return heads_; }
  bool rotates_whole_heads() const { return rotated_ == 0; }

  // The number of columns that the tables must have.
  absl::StatusOr<int64_t> Pairs(const Heads& x) const {
    const int64_t rotated = rotated_ != 0 ? rotated_ : x.head_size;
    RETURN_IF_ERROR(CheckRotatedSize(rotated, x.head_size));
    return IsKnown(rotated) ? rotated / 2 : kUnknown;
  }

  // Rotates input 0 into output 0. All axes of the tables except the last index positions.
  absl::Status RotateInput(const Heads& x, const Tensor& cosines, const Tensor& sines,
                           absl::FunctionRef<int64_t(int64_t, int64_t)> position_of,
                           RunContext& run) const {
    const RotaryTables tables = {cosines.data<float>(), sines.data<float>(),
                                 SplitAt(cosines.shape(), cosines.rank() - 1).outer,
                                 cosines.dim(-1), interleaved_};
    return Rotate(x, x.Over(run.input<float>(0)), tables, position_of, x.Over(run.output<float>(0)),
                  run.parallel());
  }

 private:
  int64_t heads_;
  int64_t rotated_;
  bool interleaved_;
};

class RotaryEmbedding final : public RotaryOperator {
 public:
  explicit RotaryEmbedding(NodeReader& node) : RotaryOperator(node) {}

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const Heads x, Heads::Of("the input", ctx.input(kX).shape, head_count()));
    ASSIGN_OR_RETURN(const int64_t pairs, Pairs(x));
    const bool indexed = ctx.has_input(kPositions);
    const Shape table = indexed ? Shape{kUnknown, pairs} : Shape{kUnknown, kUnknown, pairs};
    RETURN_IF_ERROR(CheckInputShape(ctx, kCosines, "cos_cache", table));
    RETURN_IF_ERROR(CheckInputShape(ctx, kSines, "sin_cache", ctx.input(kCosines).shape));
    ctx.set_output_shape(0, ctx.input(kX).shape);
    return CheckBroadcastsTo(indexed ? "position_ids" : "the caches' first two axes", Tokens(ctx),
                             Shape{x.batch, x.tokens});
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Heads x = *Heads::Of("", ctx.input(kX).shape, head_count());
    return [this, x, strides = BroadcastStrides(Tokens(ctx), 2)](RunContext& run) {
      const auto* positions = run.input<int64_t>(kPositions);
      const auto position_of = [&](int64_t sample, int64_t token) {
        const int64_t index = sample * strides[0] + token * strides[1];
        return positions != nullptr ? positions[index] : index;
      };
      return RotateInput(x, run.input_tensor(kCosines), run.input_tensor(kSines), position_of, run);
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const Dims tokens = Tokens(ctx);
    if (tokens.size() < 2 || tokens[0] == 1) return LeadingBatchAxis(ctx, {kX});
    return ctx.has_input(kPositions) ? LeadingBatchAxis(ctx, {kX, kPositions})
                                     : LeadingBatchAxis(ctx, {kX, kCosines, kSines});
  }

 private:
  enum Input : uint8_t { kX, kCosines, kSines, kPositions };

  // The shape of the input that selects each token's angles.
  static Dims Tokens(const NodeInfo& node) {
    return node.has_input(kPositions) ? node.input(kPositions).shape
                                      : Dims(node.input(kCosines).shape).first(2);
  }
};

// The inputs of the two com.microsoft operators, whose order differs from ONNX's.
class MicrosoftRotaryOperator : public RotaryOperator {
 protected:
  enum Input : uint8_t { kX, kPositions, kCosines, kSines };

  explicit MicrosoftRotaryOperator(NodeReader& node) : RotaryOperator(node) {
    // This attribute only disables ONNX Runtime's check that the sequence is no longer than the
    // tables.
    node.Ignore("is_packed_batching");
  }

  // Checks all but the shape of the positions.
  absl::StatusOr<Heads> Measure(const NodeInfo& node) const {
    RETURN_IF_ERROR(CheckInputTypes(node, kInt64, {kPositions}));
    RETURN_IF_ERROR(CheckInputTypes(node, kFloat32, {kCosines, kSines}));
    RETURN_IF_ERROR(CheckInputShape(node, kCosines, "cos_cache", Shape(2, kUnknown)));
    ASSIGN_OR_RETURN(const Heads x, SplitInput(node));
    ASSIGN_OR_RETURN(const int64_t pairs, Pairs(x));
    RETURN_IF_ERROR(CheckInputShape(node, kCosines, "cos_cache", Shape{kUnknown, pairs}));
    RETURN_IF_ERROR(CheckInputShape(node, kSines, "sin_cache", node.input(kCosines).shape));
    return x;
  }

 private:
  absl::StatusOr<Heads> SplitInput(const NodeInfo& node) const {
    const Shape& x = node.input(kX).shape;
    if (x.size() != 3 || head_count() != 0 || !rotates_whole_heads())
      return Heads::Of("the input", x, head_count());
    // Without num_heads, the size of a head follows from the tables.
    const int64_t head_size = MultiplySizes(node.input(kCosines).dim(1), 2);
    if (!IsKnown(x[2]) || !IsKnown(head_size)) return Heads{x[0], kUnknown, x[1], kUnknown, true};
    if (head_size == 0 || x[2] % head_size != 0) {
      return Invalid("the input's last axis of %d does not hold whole heads of cos_cache's size %d",
                     x[2], head_size);
    }
    return Heads{x[0], x[2] / head_size, x[1], head_size, true};
  }
};

class MicrosoftRotaryEmbedding final : public MicrosoftRotaryOperator {
 public:
  explicit MicrosoftRotaryEmbedding(NodeReader& node) : MicrosoftRotaryOperator(node) {
    // ONNX Runtime ignores this attribute.
    node.Ignore("scale");
  }

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const Heads x, Measure(ctx));
    ctx.set_output_shape(0, ctx.input(kX).shape);
    if (HasOffset(ctx)) return CheckOneElement(ctx, kPositions, "position_ids of one axis");
    RETURN_IF_ERROR(CheckInputShape(ctx, kPositions, "position_ids", Shape{kUnknown, x.tokens}));
    return CheckBroadcastsTo("position_ids", ctx.input(kPositions).shape, Shape{x.batch, x.tokens});
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return [this, x = *Measure(ctx), has_offset = HasOffset(ctx),
            strides = BroadcastStrides(ctx.input(kPositions).shape, 2)](RunContext& run) {
      const auto* positions = run.input<int64_t>(kPositions);
      const auto position_of = [&](int64_t sample, int64_t token) {
        return has_offset ? std::min(positions[0], kMaxElements) + token
                          : positions[sample * strides[0] + token];
      };
      return RotateInput(x, run.input_tensor(kCosines), run.input_tensor(kSines), position_of, run);
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const bool shared = HasOffset(ctx) || ctx.input(kPositions).dim(0) == 1;
    return LeadingBatchAxis(ctx, {kX, shared ? kX : kPositions});
  }

 private:
  // True if a single offset gives the position of every sample's first token.
  static bool HasOffset(const NodeInfo& node) { return node.input(kPositions).rank() < 2; }
};

// Each token has a temporal, a height and a width position, and each pair takes one of the three.
class MultimodalRotaryEmbedding final : public MicrosoftRotaryOperator {
 public:
  explicit MultimodalRotaryEmbedding(NodeReader& node)
      : MicrosoftRotaryOperator(node), scale_(node.Float("scale", 1)) {
    const int64_t layout = node.Int("mrope_layout", 0);
    if (layout != 0 && layout != 1)
      node.Refuse(Invalid("mrope_layout must be 0 or 1, but is %d", layout));
    alternates_ = layout == 1;
    const std::vector<int64_t> sections = node.Ints("mrope_section");
    const auto is_size = [](int64_t size) { return size >= 0 && size <= kMaxElements; };
    if (std::ssize(sections) == kAxes && std::ranges::all_of(sections, is_size)) {
      std::ranges::copy(sections, sections_.begin());
    } else {
      node.Refuse(Invalid("mrope_section must be three sizes"));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    ASSIGN_OR_RETURN(const Heads x, Measure(ctx));
    const int64_t sum = sections_[0] + sections_[1] + sections_[2];
    if (SurelyDiffer(sum, ctx.input(kCosines).dim(1))) {
      return Invalid("mrope_section adds up to %d, but cos_cache has %d columns", sum,
                     ctx.input(kCosines).dim(1));
    }
    ctx.set_output_shape(0, ctx.input(kX).shape);
    return CheckInputShape(ctx, kPositions, "position_ids", Shape{kAxes, x.batch, x.tokens});
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return [this, x = *Measure(ctx)](RunContext& run) -> absl::Status {
      const Tensor& positions = run.input_tensor(kPositions);
      for (const int64_t position : positions.values<int64_t>())
        RETURN_IF_ERROR(CheckPosition(position, run.input_tensor(kCosines).dim(0)));
      ASSIGN_OR_RETURN(const Tensor cosines, PerToken(run.input_tensor(kCosines), positions));
      ASSIGN_OR_RETURN(const Tensor sines, PerToken(run.input_tensor(kSines), positions));
      const auto row_of = [&](int64_t sample, int64_t token) { return sample * x.tokens + token; };
      return RotateInput(x, cosines, sines, row_of, run);
    };
  }

 private:
  static constexpr int64_t kAxes = 3;

  // Which of a token's positions a pair takes.
  int64_t AxisOf(int64_t pair) const {
    if (alternates_) return pair / kAxes < sections_[pair % kAxes] ? pair % kAxes : 0;
    if (pair < sections_[0]) return 0;
    return pair < sections_[0] + sections_[1] ? 1 : 2;
  }

  // A table with one row for each token of the batch.
  absl::StatusOr<Tensor> PerToken(const Tensor& table, const Tensor& positions) const {
    const int64_t tokens = positions.size() / kAxes;
    const int64_t pairs = table.dim(1);
    ASSIGN_OR_RETURN(Tensor rows, Tensor::Allocate(kFloat32, Shape{tokens, pairs}));
    float* to = rows.mutable_data<float>();
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const int64_t position = positions.data<int64_t>()[AxisOf(pair) * tokens + token];
        *to++ = table.data<float>()[position * pairs + pair] * scale_;
      }
    }
    return rows;
  }

  float scale_;
  bool alternates_;
  std::array<int64_t, kAxes> sections_ = {};
};

}  // namespace

void RegisterRotaryEmbeddingOps(OperatorRegistry& ops) {
  ops.Add({.name = "RotaryEmbedding",
           .versions = {23},
           .types = {kFloat32},
           .make = FromNode<RotaryEmbedding>});
  const auto add_microsoft = [&](std::string_view name, OperatorOr (*make)(NodeReader&)) {
    ops.Add({.name = name,
             .domain = kMicrosoftDomain,
             .versions = {1},
             .types = {kFloat32},
             .min_inputs = 4,
             .max_inputs = 4,
             .make = make});
  };
  add_microsoft("RotaryEmbedding", FromNode<MicrosoftRotaryEmbedding>);
  add_microsoft("MRotaryEmbedding", FromNode<MultimodalRotaryEmbedding>);
}

}  // namespace onnxd
