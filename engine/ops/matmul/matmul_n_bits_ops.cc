// MatMulNBits and MatMulBnb4: float32 activations times weights of 2, 4 or 8 bits that are
// quantized in blocks. The weights stay quantized in memory.
#include <array>
#include <bit>

#include "engine/base/memory.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/matmul/dequantizing_matmul.h"

namespace onnxd {
namespace {

using enum DType;

// Checks an input whose shape varies between exporters. An absent input passes.
absl::Status CheckFlatInput(const NodeInfo& node, int input, std::string_view name, DType type,
                            int64_t size) {
  if (!node.has_input(input)) return absl::OkStatus();
  const ValueInfo& info = node.input(input);
  if (info.dtype == type && !SurelyDiffer(info.size(), size)) return absl::OkStatus();
  return Invalid("%s must be %d values of %v, but is %s", name, size, type, info.ToString());
}

// What the two operators share. Input 0 is A, and its last axis is replaced in the output.
class BlockQuantizedMatMul : public Operator {
 public:
  explicit BlockQuantizedMatMul(NodeReader& node)
      : matmul_{node.Int("K"), node.Int("N")}, block_size_(node.Int("block_size")) {
    constexpr int64_t kMaxSize = int64_t{1} << 31;
    if (block_size_ < 16 || block_size_ > kMaxSize ||
        !std::has_single_bit(static_cast<uint64_t>(block_size_))) {
      node.Refuse(Invalid("block_size must be a power of 2 from 16 up, but is %d", block_size_));
    }
    if (std::min(matmul_.k, matmul_.n) < 1 || std::max(matmul_.k, matmul_.n) > kMaxSize) {
      node.Refuse(Invalid("K and N must be in [1, 2^31], but are %d and %d", matmul_.k, matmul_.n));
    }
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisOtherThan(ctx, -1);
  }

  double Flops(const NodeInfo& node) const override {
    return 2.0 * node.input(0).size() * matmul_.n;
  }

 protected:
  absl::Status InferOutput(InferContext& ctx) const {
    Shape shape = ctx.input(0).shape;
    if (shape.empty() || SurelyDiffer(shape.back(), matmul_.k)) {
      return Invalid("the last axis of A must have K = %d elements", matmul_.k);
    }
    shape.back() = matmul_.n;
    ctx.set_output_shape(0, shape);
    return absl::OkStatus();
  }

  absl::Status Multiply(RunContext& run, DequantizingMatMul::Weights weights,
                        const float* bias) const {
    matmul_.Run(run.input<float>(0), run.input_tensor(0).size() / matmul_.k, weights, bias,
                run.output<float>(0), run.scratch(), run.parallel());
    return run.CheckInterrupt();
  }

  DequantizingMatMul matmul_;
  int64_t block_size_;
};

class MatMulNBits final : public BlockQuantizedMatMul {
 public:
  explicit MatMulNBits(NodeReader& node) : BlockQuantizedMatMul(node) {
    node.Ignore("accuracy_level");  // The lowest precision allowed, and float32 is the highest.
    if (node.Int("weight_prepacked", 0) != 0) {
      node.Refuse(
          Unsupported("weight_prepacked must be 0: other layouts belong to one GPU's kernels"));
    }
    const int64_t bits = node.Int("bits", 4);
    if (bits != 2 && bits != 4 && bits != 8) {
      node.Refuse(Unsupported("bits must be 2, 4 or 8, but is %d", bits));
    }
    bits_ = static_cast<int>(bits);
  }

  absl::Status Infer(InferContext& ctx) const override {
    const auto check = [&](Input input, std::string_view name, DType type, int64_t per_channel) {
      return CheckFlatInput(ctx, input, name, type, MultiplySizes(per_channel, matmul_.n));
    };
    RETURN_IF_ERROR(check(kBias, "bias", kFloat32, 1));
    // Until B's size is known it may be empty, and so may the quantization parameters.
    if (!ctx.input(kWeights).is_static() || IsOmitted(ctx.input(kWeights))) return InferOutput(ctx);
    RETURN_IF_ERROR(check(kWeights, "B", kUint8, channel_bytes()));
    RETURN_IF_ERROR(check(kScales, "scales", kFloat32, blocks()));
    RETURN_IF_ERROR(ctx.has_input(kZeros) && ctx.input(kZeros).dtype == kFloat32
                        ? check(kZeros, "zero_points", kFloat32, blocks())
                        : check(kZeros, "zero_points", kUint8, zero_bytes()));
    if (ctx.has_input(kGroups)) {
      // Some exporters pad g_idx to whole blocks.
      const int64_t padded = blocks() * block_size_;
      const int64_t size = ctx.input(kGroups).size() == padded ? padded : matmul_.k;
      RETURN_IF_ERROR(CheckFlatInput(ctx, kGroups, "g_idx", kInt32, size));
    }
    if (const Tensor* groups = ctx.constant(kGroups)) RETURN_IF_ERROR(CheckGroups(*groups));
    return InferOutput(ctx);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    if (ctx.input(kWeights).size() == 0) return WriteBias;
    Kernel kernel = [this](RunContext& run) {
      if (run.has_input(kGroups)) RETURN_IF_ERROR(CheckGroups(run.input_tensor(kGroups)));
      return Multiply(
          run,
          [&](int64_t channel, float* out) { Channel(run, channel).Dequantize(matmul_.k, out); },
          run.input<float>(kBias));
    };
    return std::move(kernel).WithScratch(matmul_.ScratchBytes(ctx.workers()));
  }

 private:
  enum Input : uint8_t { kA, kWeights, kScales, kZeros, kGroups, kBias };

  int64_t blocks() const { return CeilDiv(matmul_.k, block_size_); }
  int64_t channel_bytes() const { return blocks() * block_size_ * bits_ / 8; }
  int64_t zero_bytes() const { return CeilDiv(blocks() * bits_, 8); }

  // B with some of its three dimensions set to 0 stands for weights that are all zero, as in a LoRA
  // adapter that is switched off.
  bool IsOmitted(const ValueInfo& b) const {
    const auto zero_or_same = [](int64_t size, int64_t usual) {
      return size == 0 || size == usual;
    };
    return b.size() == 0 &&
           std::ranges::equal(b.shape, Shape{matmul_.n, blocks(), block_size_ * bits_ / 8},
                              zero_or_same);
  }

  static absl::Status WriteBias(RunContext& run) {
    const float* bias = run.input<float>(kBias);
    Tensor& y = run.output_tensor(0);
    for (int64_t i = 0; i < y.size(); ++i) {
      y.mutable_data<float>()[i] = bias != nullptr ? bias[i % y.dim(-1)] : 0;
    }
    return absl::OkStatus();
  }

  absl::Status CheckGroups(const Tensor& groups) const {
    for (const int32_t block : groups.values<int32_t>().first(matmul_.k)) {
      if (block >= 0 && block < blocks()) continue;
      return Invalid("g_idx must hold block numbers in [0, %d], but holds %d", blocks() - 1, block);
    }
    return absl::OkStatus();
  }

  QuantizedChannel Channel(const RunContext& run, int64_t n) const {
    QuantizedChannel channel = {.bits = bits_,
                                .block_size = block_size_,
                                .values = run.input<uint8_t>(kWeights) + n * channel_bytes(),
                                .scales = run.input<float>(kScales) + n * blocks(),
                                .block_of = run.input<int32_t>(kGroups)};
    if (!run.has_input(kZeros)) return channel;
    if (run.input_tensor(kZeros).dtype() == kFloat32) {
      channel.float_zeros = run.input<float>(kZeros) + n * blocks();
    } else {
      channel.packed_zeros = run.input<uint8_t>(kZeros) + n * zero_bytes();
    }
    return channel;
  }

  int bits_;
};

// The values of the 16 codes of bitsandbytes' two types. NF4's are quantiles of a normal
// distribution, from the QLoRA paper.
using CodeValues = std::array<float, 16>;
constexpr CodeValues kFp4 = {0,     1 / 192.f,  2 / 3.f,  1,  1 / 3.f,  0.5f,  1 / 6.f,  0.25f,
                             -0.0f, -1 / 192.f, -2 / 3.f, -1, -1 / 3.f, -0.5f, -1 / 6.f, -0.25f};
constexpr CodeValues kNf4 = {-1,           -0.6961928f,  -0.52507305f, -0.3949175f,
                             -0.28444138f, -0.18477343f, -0.09105004f, 0,
                             0.0795803f,   0.1609302f,   0.2461123f,   0.33791524f,
                             0.44070983f,  0.562617f,    0.72295684f,  1};

// The weights are one flat array of [N, K] codes, so a block may span two channels. The first code
// of a byte is in its high bits.
class MatMulBnb4 final : public BlockQuantizedMatMul {
 public:
  explicit MatMulBnb4(NodeReader& node)
      : BlockQuantizedMatMul(node), transpose_b_(node.Bool("transB", true)) {
    node.Ignore("training_mode");  // It only tells the optimizer to keep the node's gradient.
    const int64_t type = node.Int("quant_type");
    if (type != 0 && type != 1) {
      node.Refuse(Invalid("quant_type must be 0 (FP4) or 1 (NF4), but is %d", type));
    }
    code_values_ = type == 0 ? kFp4 : kNf4;
    if (!transpose_b_) std::swap(matmul_.k, matmul_.n);
  }

  absl::Status Infer(InferContext& ctx) const override {
    const int64_t weights = matmul_.k * matmul_.n;
    RETURN_IF_ERROR(CheckFlatInput(ctx, 1, "B", kUint8, CeilDiv(weights, 2)));
    RETURN_IF_ERROR(CheckFlatInput(ctx, 2, "absmax", kFloat32, CeilDiv(weights, block_size_)));
    return InferOutput(ctx);
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    Kernel kernel = [this](RunContext& run) {
      const auto* codes = run.input<uint8_t>(1);
      const auto* absmax = run.input<float>(2);
      const int block_shift = std::countr_zero(static_cast<uint64_t>(block_size_));
      const auto dequantize = [&](int64_t channel, float* out) {
        for (int64_t i = 0; i < matmul_.k; ++i) {
          const int64_t at = transpose_b_ ? channel * matmul_.k + i : i * matmul_.n + channel;
          out[i] = code_values_[PackedValue(codes, at ^ 1, 4)] * absmax[at >> block_shift];
        }
      };
      return Multiply(run, dequantize, nullptr);
    };
    return std::move(kernel).WithScratch(matmul_.ScratchBytes(ctx.workers()));
  }

 private:
  bool transpose_b_;
  CodeValues code_values_;
};

}  // namespace

void RegisterMatmulNBitsOps(OperatorRegistry& ops) {
  ops.Add({.name = "MatMulNBits",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 3,
           .max_inputs = 6,
           .make = FromNode<MatMulNBits>,
           .note = "2, 4 or 8 bits. It always computes in float32."});
  ops.Add({.name = "MatMulBnb4",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 3,
           .max_inputs = 3,
           .make = FromNode<MatMulBnb4>});
}

}  // namespace onnxd
