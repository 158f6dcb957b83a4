// com.microsoft's SparseAttention: causal grouped-query attention in which each head sees only some
// blocks of the keys. The cache has a fixed capacity.
#include <algorithm>
#include <functional>
#include <limits>

#include "engine/graph/operator_registry.h"
#include "engine/ops/attention/grouped_qkv.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

using enum DType;
using enum GroupedQkv::Input;

// The inputs after GroupedQkv's.
constexpr int kRowStarts = 5;
constexpr int kColumns = 6;
constexpr int kTotalLength = 7;
constexpr int kLengths = 8;
constexpr int kCosineCache = 9;

// For each layout, the blocks of keys that each block of queries sees, as a CSR matrix. Layouts are
// assigned to heads round-robin.
class BlockLayouts {
 public:
  BlockLayouts(const Tensor& row_starts, const Tensor& columns, int64_t block_size)
      : row_starts_(row_starts), columns_(columns), block_size_(block_size) {}

  // Checks the rows that sequences of up to `length` tokens use.
  absl::Status Check(int64_t length) const {
    const int64_t rows = (length + block_size_ - 1) / block_size_;
    if (rows > row_starts_.dim(1) - 1) {
      return Invalid("%d tokens need %d rows of blocks, but block_row_indices has shape %s", length,
                     rows, ShapeString(row_starts_.shape()));
    }
    for (int64_t layout = 0; layout < row_starts_.dim(0); ++layout) {
      for (int64_t row = 0; row < rows; ++row) {
        const int32_t* start = StartOf(layout, row);
        if (start[0] < 0 || start[0] > start[1] || start[1] > columns_.dim(1))
          return Invalid("block_row_indices must ascend within [0, %d]", columns_.dim(1));
        const std::span<const int32_t> blocks = Row(layout, row);
        if (!std::ranges::is_sorted(blocks) || (!blocks.empty() && blocks.front() < 0))
          return Invalid("the block_col_indices of row %d must ascend from 0 or more", row);
      }
    }
    return absl::OkStatus();
  }

  void HideKeys(int64_t head, int64_t position, int64_t first_key, std::span<float> scores) const {
    const auto hide = [&](int64_t begin, int64_t end) {
      const auto at = [&](int64_t key) {
        return scores.begin() + std::clamp<int64_t>(key - first_key, 0, std::ssize(scores));
      };
      if (begin < end) std::fill(at(begin), at(end), std::numeric_limits<float>::lowest());
    };
    int64_t gap = 0;
    for (const int64_t block : Row(head % row_starts_.dim(0), position / block_size_)) {
      hide(gap, block * block_size_);
      gap = (block + 1) * block_size_;
    }
    hide(gap, kMaxElements);
  }

 private:
  const int32_t* StartOf(int64_t layout, int64_t row) const {
    return row_starts_.data<int32_t>() + layout * row_starts_.dim(1) + row;
  }
  std::span<const int32_t> Row(int64_t layout, int64_t row) const {
    const int32_t* start = StartOf(layout, row);
    return columns_.values<int32_t>().subspan(layout * columns_.dim(1) + start[0],
                                              start[1] - start[0]);
  }

  const Tensor& row_starts_;
  const Tensor& columns_;
  int64_t block_size_;
};

class SparseAttention final : public Operator {
 public:
  explicit SparseAttention(NodeReader& node)
      : qkv_(node, kCosineCache),
        scale_(node.Float("scale", 0)),
        block_size_(node.Int("sparse_block_size")) {
    if (block_size_ < 1 || block_size_ > std::numeric_limits<int32_t>::max())
      node.Refuse(Invalid("sparse_block_size must be a positive size, but is %d", block_size_));
    for (int input = kPastKey; input <= kLengths; ++input) {
      if (!node.has_input(input)) node.Refuse(Invalid("input %d is required", input));
    }
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckInputTypes(ctx, kFloat32, {kPastKey, kPastValue}));
    RETURN_IF_ERROR(CheckInputTypes(ctx, kInt32, {kRowStarts, kColumns, kTotalLength, kLengths}));
    ASSIGN_OR_RETURN(const MultiHead heads, qkv_.Measure(ctx));
    const Heads& query = heads.query();
    RETURN_IF_ERROR(CheckInputShape(ctx, kKey, "the key", Shape{kUnknown, query.tokens, kUnknown}));
    RETURN_IF_ERROR(CheckInputShape(ctx, kRowStarts, "block_row_indices", Shape(2, kUnknown)));
    const int64_t layouts = ctx.input(kRowStarts).dim(0);
    if (layouts == 0) return Invalid("block_row_indices holds no layout");
    RETURN_IF_ERROR(CheckInputShape(ctx, kColumns, "block_col_indices", Shape{layouts, kUnknown}));
    RETURN_IF_ERROR(CheckOneElement(ctx, kTotalLength, "total_sequence_length"));
    RETURN_IF_ERROR(
        CheckInputShape(ctx, kLengths, "key_total_sequence_lengths", Shape{query.batch}));
    ctx.set_output_shape(0, heads.Output().shape());
    ctx.set_output_shape(1, ctx.input(kPastKey).shape);
    ctx.set_output_shape(2, ctx.input(kPastValue).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const MultiHead heads = *qkv_.Measure(ctx);
    Kernel kernel = [this, heads](RunContext& run) { return Run(heads, run); };
    return std::move(kernel).WithScratch(simd::AttentionScratchBytes(heads.sizes(), ctx.workers()));
  }

  double Flops(const NodeInfo& node) const override { return qkv_.Measure(node)->Flops(); }

 private:
  // Fills the present keys (`which` is 0) or values (1), and returns them.
  static absl::StatusOr<Operand> Extend(int which, const Operand& added, const Sequences& sequences,
                                        RunContext& run) {
    const Tensor& past = run.input_tensor(kPastKey + which);
    Tensor present = OptionalOutput(run, 1 + which);
    if (!present) {
      ASSIGN_OR_RETURN(present, Tensor::Allocate(kFloat32, past.shape()));
    }
    const auto update_of = [&](int64_t sample) {
      CacheUpdate update = sequences.Append(sample);
      update.copies_rest = true;
      return update;
    };
    UpdateCache(past, AsBytes(added.array()), update_of, present, run.parallel());
    return Operand{added.sizes.Cached(past.dim(2)), present};
  }

  absl::Status Run(const MultiHead& heads, RunContext& run) const {
    const int64_t longest = *run.input<int32_t>(kTotalLength);
    if (longest > heads.past_length()) {
      return Invalid("total_sequence_length is %d, but the cache holds only %d tokens", longest,
                     heads.past_length());
    }
    ASSIGN_OR_RETURN(const Sequences sequences,
                     Sequences::Of(heads, {.name = "key_total_sequence_lengths",
                                           .lengths = run.input<int32_t>(kLengths),
                                           .longest = longest}));
    const BlockLayouts layouts(run.input_tensor(kRowStarts), run.input_tensor(kColumns),
                               block_size_);
    RETURN_IF_ERROR(layouts.Check(longest));
    GroupedQkv::Operands qkv = GroupedQkv::Read(heads, run);
    RETURN_IF_ERROR(qkv_.Rotate(qkv, sequences, run));
    ASSIGN_OR_RETURN(qkv.key, Extend(0, qkv.key, sequences, run));
    ASSIGN_OR_RETURN(qkv.value, Extend(1, qkv.value, sequences, run));
    simd::AttentionArgs args = {.query = qkv.query.array(),
                                .key = qkv.key.array(),
                                .value = qkv.value.array(),
                                .scale = scale_,
                                .right_window = 0,
                                .extent = std::bind_front(&Sequences::Extent, &sequences),
                                .edit_scores = std::bind_front(&BlockLayouts::HideKeys, &layouts)};
    heads.Attend(args, run);
    return absl::OkStatus();
  }

  GroupedQkv qkv_;
  float scale_;
  int64_t block_size_;
};

}  // namespace

void RegisterSparseAttentionOps(OperatorRegistry& ops) {
  ops.Add({.name = "SparseAttention",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .max_inputs = 11,
           .max_outputs = 3,
           .make = FromNode<SparseAttention>,
           .note = "The hidden blocks are computed and then masked, so they save no time."});
}

}  // namespace onnxd
