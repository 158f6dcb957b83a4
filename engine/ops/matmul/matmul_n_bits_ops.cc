// MatMulNBits: float32 rows times weights of 2, 4 or 8 bits, quantized in blocks along the depth.
// The weights stay as small as they are in the file, and are widened a panel at a time.
#include <bit>

#include "engine/graph/operator_registry.h"
#include "engine/kernels/common/scratch.h"
#include "engine/kernels/gemm/gemm.h"
#include "engine/kernels/int8/quantize.h"
#include "engine/kernels/ml/matrix_vector.h"

namespace onnxd {
namespace {

enum Input : uint8_t { kA, kWeights, kScales, kZeros, kGroups, kBias };

struct Format {
  int64_t blocks() const { return CeilDiv(depth, block_size); }
  int64_t padded_depth() const { return blocks() * block_size; }
  int64_t column_bytes() const { return padded_depth() * bits / 8; }
  int64_t zero_bytes() const { return CeilDiv(blocks() * bits, 8); }

  int64_t depth;
  int64_t columns;
  int64_t bits;
  int64_t block_size;
};

class MatMulNBits final : public Operator {
 public:
  explicit MatMulNBits(const Format& format) : format_(format) {}

  absl::Status Infer(InferContext& ctx) const override {
    const auto check = [&](Input input, std::string_view name, DType type, int64_t per_column) {
      if (!ctx.has_input(input)) return absl::OkStatus();
      const ValueInfo& info = ctx.input(input);
      const int64_t size = MultiplySizes(per_column, format_.columns);
      if (info.dtype == type && !SurelyDiffer(info.size(), size)) return absl::OkStatus();
      return Invalid("%s must be %d values of %v, but is %s", name, size, type, info.ToString());
    };
    RETURN_IF_ERROR(check(kWeights, "B", DType::kUint8, format_.column_bytes()));
    RETURN_IF_ERROR(check(kScales, "scales", DType::kFloat32, format_.blocks()));
    RETURN_IF_ERROR(check(kBias, "bias", DType::kFloat32, 1));
    RETURN_IF_ERROR(ctx.has_input(kZeros) && ctx.input(kZeros).dtype == DType::kFloat32
                        ? check(kZeros, "zero_points", DType::kFloat32, format_.blocks())
                        : check(kZeros, "zero_points", DType::kUint8, format_.zero_bytes()));
    Shape shape = ctx.input(kA).shape;
    if (shape.empty() || SurelyDiffer(shape.back(), format_.depth)) {
      return Invalid("the last axis of A must have K = %d elements", format_.depth);
    }
    shape.back() = format_.columns;
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int64_t rows = ctx.input(kA).size() / format_.depth;
    // A few rows are not worth packing for: they meet the widened columns directly.
    const bool packs = rows > 3 || format_.padded_depth() != format_.depth;
    const int64_t width = packs ? simd::PanelWidth() : 4;
    const int64_t worker_bytes = Scratch(format_, width, nullptr).layout.bytes();
    const int64_t grain = CeilDiv(1 << 16, ctx.input(kA).size() * width);
    Kernel kernel = [=, this](RunContext& run) {
      const auto multiply = [&](int64_t begin, int64_t end, int worker) {
        const Scratch scratch(format_, width, run.scratch() + worker * worker_bytes);
        for (int64_t part = begin; part < end; ++part) {
          if (packs && run.parallel().Interrupted()) return;
          const int64_t count = std::min(width, format_.columns - part * width);
          Widen(run, part * width, count, scratch);
          Multiply(run, rows, part * width, count, packs, scratch);
        }
      };
      run.parallel().ForRanges(CeilDiv(format_.columns, width), grain, multiply);
      return run.CheckInterrupt();
    };
    kernel.scratch_bytes = worker_bytes * ctx.workers();
    return kernel;
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const std::optional<int> axis = ctx.SoleBatchAxis(kA);
    return axis && *axis < ctx.input(kA).rank() - 1 ? axis : std::nullopt;
  }

  double Flops(const NodeInfo& node) const override {
    return 2.0 * node.input(kA).size() * format_.columns;
  }

 private:
  struct Scratch {
    Scratch(const Format& format, int64_t width, std::byte* memory)
        : layout(memory),
          zeros(layout.Take<float>(format.blocks())),
          columns(layout.Take<float>(width * format.padded_depth())),
          panel(layout.Take<float>(simd::PackedSize(format.depth, width))) {}

    simd::ScratchLayout layout;
    float* zeros;
    float* columns;
    float* panel;
  };

  void Widen(RunContext& run, int64_t first, int64_t count, const Scratch& scratch) const {
    const int64_t blocks = format_.blocks();
    const int64_t bits = format_.bits;
    const DType zero_type =
        run.has_input(kZeros) ? run.input_tensor(kZeros).dtype() : DType::kUndefined;
    if (zero_type == DType::kUndefined) std::fill_n(scratch.zeros, blocks, 1 << (bits - 1));
    for (int64_t n = first; n < first + count; ++n) {
      if (zero_type == DType::kUint8) {
        const uint8_t* packed = run.input<uint8_t>(kZeros) + n * format_.zero_bytes();
        for (int64_t i = 0; i < blocks; ++i) {
          scratch.zeros[i] = packed[i * bits >> 3] >> (i * bits & 7) & ((1 << bits) - 1);
        }
      }
      simd::DequantizeBlocks(
          run.input<uint8_t>(kWeights) + n * format_.column_bytes(), bits, blocks,
          format_.block_size, run.input<float>(kScales) + n * blocks,
          zero_type == DType::kFloat32 ? run.input<float>(kZeros) + n * blocks : scratch.zeros,
          scratch.columns + (n - first) * format_.padded_depth());
    }
  }

  void Multiply(RunContext& run, int64_t rows, int64_t first, int64_t count, bool packs,
                const Scratch& scratch) const {
    const float* a = run.input<float>(kA);
    const float* bias = run.has_input(kBias) ? run.input<float>(kBias) + first : nullptr;
    float* c = run.output<float>(0) + first;
    if (packs) {
      const simd::MatrixB b = {scratch.columns, format_.depth, count, 1, format_.padded_depth()};
      simd::Gemm({rows,
                  a,
                  format_.depth,
                  simd::PackB(b, scratch.panel),
                  c,
                  format_.columns,
                  {.bias = bias}});
      return;
    }
    for (int64_t row = 0; row < rows; ++row, c += format_.columns) {
      simd::DotWithRows(a + row * format_.depth, scratch.columns, count, format_.depth, c);
      if (bias != nullptr) std::transform(c, c + count, bias, c, std::plus());
    }
  }

  Format format_;
};

OperatorOr MakeMatMulNBits(NodeReader& node) {
  constexpr int64_t kMaxSize = int64_t{1} << 31;
  const Format format = {node.Int("K"), node.Int("N"), node.Int("bits", 4), node.Int("block_size")};
  node.Ignore("accuracy_level");  // The lowest precision allowed, and float32 is the highest.
  if (node.Int("weight_prepacked", 0) != 0) {
    node.Refuse(
        Unsupported("weight_prepacked must be 0: other layouts belong to one GPU's kernels"));
  }
  if (node.has_input(kGroups))
    node.Refuse(Unsupported("the deprecated input g_idx is not supported"));
  if (format.bits != 2 && format.bits != 4 && format.bits != 8) {
    node.Refuse(Unsupported("bits must be 2, 4 or 8, but is %d", format.bits));
  }
  if (format.block_size < 16 || format.block_size > kMaxSize ||
      !std::has_single_bit(static_cast<uint64_t>(format.block_size))) {
    node.Refuse(
        Invalid("block_size must be a power of 2 from 16 up, but is %d", format.block_size));
  }
  if (std::min(format.depth, format.columns) < 1 ||
      std::max(format.depth, format.columns) > kMaxSize) {
    node.Refuse(
        Invalid("K and N must be in [1, 2^31], but are %d and %d", format.depth, format.columns));
  }
  return std::make_shared<MatMulNBits>(format);
}

}  // namespace

void RegisterMatmulNBitsOps(OperatorRegistry& ops) {
  ops.Add({.name = "MatMulNBits",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {DType::kFloat32},
           .min_inputs = 3,
           .max_inputs = 6,
           .make = MakeMatMulNBits,
           .note = "2, 4 or 8 bits, without g_idx. It always computes in float32."});
}

}  // namespace onnxd
