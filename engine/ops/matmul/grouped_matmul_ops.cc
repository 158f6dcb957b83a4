// GroupedMatMul, the expert layer of a mixture of experts. Its function body copies a whole weight
// matrix for each token. This operator sorts the tokens by group instead, and runs one GEMM for
// each group.
#include <algorithm>
#include <numeric>
#include <vector>

#include "engine/kernels/common/scratch.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

enum GroupedInput : uint8_t { kTokens, kWeights, kGroups, kGroupBias };

// A selection is one element of group_indices, and makes one row of the output.
struct GroupSizes {
  int64_t selections() const { return tokens * selections_per_token; }

  int64_t tokens;
  int64_t selections_per_token;
  int64_t groups;
  int64_t k;
  int64_t n;
};

struct GroupScratch {
  // Tokens go through the GEMM in chunks of this many, which bounds `results`.
  static constexpr int64_t kChunk = 256;

  GroupScratch(const GroupSizes& sizes, bool packs_weights, std::byte* memory)
      : layout(memory),
        order(layout.Take<int64_t>(sizes.selections())),
        token_offsets(layout.Take<int64_t>(kChunk)),
        results(layout.Take<float>(std::min(kChunk, sizes.selections()) * sizes.n)),
        packed(layout.Take<float>(packs_weights ? simd::PackedSize(sizes.k, sizes.n) : 0)) {}

  simd::ScratchLayout layout;
  // The selections, sorted by group.
  int64_t* order;
  int64_t* token_offsets;
  float* results;
  float* packed;
};

class GroupedMatMul final : public Operator {
 public:
  explicit GroupedMatMul(NodeReader& node) : transpose_b_(node.Bool("transB", false)) {}

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(kTokens), "the input", 2, 2));
    RETURN_IF_ERROR(CheckRank(ctx.input(kWeights), "the weights", 3, 3));
    RETURN_IF_ERROR(CheckRank(ctx.input(kGroups), "group_indices", 2, 2));
    const GroupSizes sizes = SizesOf(ctx);
    RETURN_IF_ERROR(CheckInputShape(ctx, kTokens, "the input", Shape{kUnknown, sizes.k}));
    RETURN_IF_ERROR(CheckInputShape(ctx, kGroups, "group_indices", Shape{sizes.tokens, kUnknown}));
    RETURN_IF_ERROR(CheckInputShape(ctx, kGroupBias, "the bias", Shape{sizes.groups, sizes.n}));
    ctx.set_output_shape(0, Shape{sizes.tokens, sizes.selections_per_token, sizes.n});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const GroupSizes sizes = SizesOf(ctx);
    return Kernel([this, sizes](RunContext& run) { return Run(sizes, run); })
        .WithScratch(GroupScratch(sizes, packed_.empty(), nullptr).layout.bytes());
  }

  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override {
    // For tiny matrices, the padding of their panels would dwarf the weights.
    constexpr int64_t kSmallestPacked = 1024;
    const Tensor* weights = node.constant(kWeights);
    if (weights == nullptr || weights->rank() != 3 ||
        weights->dim(1) * weights->dim(2) < kSmallestPacked || weights->size() == 0) {
      return Binding{};
    }
    auto bound = std::make_shared<GroupedMatMul>(*this);
    for (int64_t group = 0; group < weights->dim(0); ++group) {
      ASSIGN_OR_RETURN(bound->packed_.emplace_back(),
                       simd::PackedWeights::Pack(MatrixOf(*weights, group)));
    }
    return Binding{bound, {kWeights}};
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const bool independent = ctx.batch_axis(kTokens) == 0 && ctx.batch_axis(kGroups) == 0 &&
                             ctx.batch_axis(kWeights) == BatchContext::kNoBatchAxis &&
                             ctx.batch_axis(kGroupBias) == BatchContext::kNoBatchAxis;
    return independent ? std::optional(0) : std::nullopt;
  }

  double Flops(const NodeInfo& node) const override {
    return 2.0 * static_cast<double>(node.output(0).size()) * static_cast<double>(SizesOf(node).k);
  }

 private:
  GroupSizes SizesOf(const NodeInfo& node) const {
    const ValueInfo& weights = node.input(kWeights);
    return {.tokens = node.input(kTokens).dim(0),
            .selections_per_token = node.input(kGroups).dim(1),
            .groups = weights.dim(0),
            .k = weights.dim(transpose_b_ ? 2 : 1),
            .n = weights.dim(transpose_b_ ? 1 : 2)};
  }

  simd::MatrixB MatrixOf(const Tensor& weights, int64_t group) const {
    const int64_t rows = weights.dim(1);
    const int64_t columns = weights.dim(2);
    const float* data = weights.data<float>() + group * rows * columns;
    if (transpose_b_) return {data, columns, rows, 1, columns};
    return {data, rows, columns, columns, 1};
  }

  absl::Status Run(const GroupSizes& sizes, RunContext& run) const {
    const Tensor& groups = run.input_tensor(kGroups);
    for (int64_t i = 0; i < groups.size(); ++i) {
      if (groups.IntAt(i) >= 0 && groups.IntAt(i) < sizes.groups) continue;
      return Invalid("group_indices must be in [0, %d), but element %d is %d", sizes.groups, i,
                     groups.IntAt(i));
    }
    const GroupScratch scratch(sizes, packed_.empty(), run.scratch());
    std::span order(scratch.order, groups.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(groups.IntAt(i), i); });
    while (!order.empty()) {
      const int64_t group = groups.IntAt(order.front());
      const auto end =
          std::ranges::find_if(order, [&](int64_t i) { return groups.IntAt(i) != group; });
      const size_t count = end - order.begin();
      RETURN_IF_ERROR(RunGroup(sizes, group, order.first(count), scratch, run));
      order = order.subspan(count);
    }
    return absl::OkStatus();
  }

  absl::Status RunGroup(const GroupSizes& sizes, int64_t group, std::span<const int64_t> selections,
                        const GroupScratch& scratch, RunContext& run) const {
    simd::GemmArgs args = {.a = run.input<float>(kTokens),
                           .c = scratch.results,
                           .c_stride = sizes.n,
                           .row_offsets = scratch.token_offsets};
    if (packed_.empty()) {
      args.b =
          simd::PackB(MatrixOf(run.input_tensor(kWeights), group), scratch.packed, run.parallel());
    } else {
      args.b = packed_[group];
    }
    if (run.has_input(kGroupBias))
      args.epilogue.bias = run.input<float>(kGroupBias) + group * sizes.n;
    for (; !selections.empty(); selections = selections.subspan(args.rows)) {
      args.rows = std::min(GroupScratch::kChunk, std::ssize(selections));
      for (int64_t i = 0; i < args.rows; ++i) {
        scratch.token_offsets[i] = selections[i] / sizes.selections_per_token * sizes.k;
      }
      simd::Gemm(args, run.parallel());
      RETURN_IF_ERROR(run.CheckInterrupt());
      for (int64_t i = 0; i < args.rows; ++i) {
        std::copy_n(scratch.results + i * sizes.n, sizes.n,
                    run.output<float>(0) + selections[i] * sizes.n);
      }
    }
    return absl::OkStatus();
  }

  bool transpose_b_;
  // The packed weights of each group; empty until constant weights are bound.
  std::vector<simd::PackedWeights> packed_;
};

}  // namespace

void RegisterGroupedMatmulOps(OperatorRegistry& ops) {
  ops.Add({.name = "GroupedMatMul",
           .versions = {29},
           .types = {DType::kFloat32},
           .make = FromNode<GroupedMatMul>,
           .note = "float64 runs as a function."});
}

}  // namespace onnxd
