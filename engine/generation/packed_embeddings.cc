#include "engine/generation/packed_embeddings.h"

#include <optional>

#include "engine/kernels/gemm/packed_columns.h"
#include "engine/ops/movement/indexing.h"
#include "engine/rewrite/graph_editor.h"

namespace onnxd {
namespace {

constexpr int64_t kMinPackedElements = 64 << 10;

// A Gather of rows. It is the original operator until its table has been packed.
class PackedGather final : public Operator {
 public:
  explicit PackedGather(OperatorPtr gather) : gather_(std::move(gather)) {}

  absl::Status Infer(InferContext& ctx) const override { return gather_->Infer(ctx); }

  Kernel Prepare(const PrepareContext& ctx) const override {
    if (!table_) return gather_->Prepare(ctx);
    Kernel kernel = [this](RunContext& run) -> absl::Status {
      constexpr int64_t kGrain = 4;
      const Tensor& indices = run.input_tensor(1);
      auto* rows = run.scratch<int64_t>();
      RETURN_IF_ERROR(ResolveIndices(indices, {&table_->columns, 1}, 0, rows));
      auto* output = run.output<float>(0);
      run.parallel().ForRanges(indices.size(), kGrain, [&](int64_t begin, int64_t end, int) {
        for (int64_t i = begin; i < end; ++i)
          simd::UnpackColumn(*table_, rows[i], output + i * table_->k);
      });
      return absl::OkStatus();
    };
    return std::move(kernel).WithScratch(OffsetsBytes(ctx.input(1)));
  }

  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override {
    const Tensor& table = *node.constant(0);
    auto bound = std::make_shared<PackedGather>(gather_);
    ASSIGN_OR_RETURN(bound->table_, simd::PackedWeights::Pack({table.data<float>(), table.dim(1),
                                                               table.dim(0), 1, table.dim(1)}));
    return Binding{bound, {0}};
  }

 private:
  OperatorPtr gather_;
  // The transposed table.
  std::optional<simd::PackedWeights> table_;
};

}  // namespace

void PackEmbeddings(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (!IsOp(node, "Gather")) continue;
    const Tensor& table = graph.values[node.inputs[0]].constant;
    const auto* axis = FindAttribute<int64_t>(node.attributes, "axis");
    if (table.dtype() != DType::kFloat32 || table.rank() != 2 ||
        table.size() < kMinPackedElements || (axis != nullptr && *axis != 0)) {
      continue;
    }
    node.op_type = "PackedGather";
    node.op = std::make_shared<PackedGather>(node.op);
  }
}

}  // namespace onnxd
