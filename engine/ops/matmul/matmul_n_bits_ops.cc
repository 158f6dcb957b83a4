// MatMulNBits and MatMulBnb4: float32 activations times weights of 2, 4 or 8 bits that are
// quantized in blocks. The weights stay quantized in memory.
#include <array>
#include <bit>
#include <functional>
#include <optional>

#include "engine/base/memory.h"
#include "engine/kernels/nbits/nbits.h"
#include "engine/ops/common/epilogue.h"
#include "engine/ops/common/input_shapes.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/matmul/dequantizing_matmul.h"
#include "engine/ops/matmul/matmul_n_bits.h"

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

// Constant weights of 4 or 8 bits are packed for the kernels of nbits.h. The rare forms are
// dequantized as they are read: 2 bits, g_idx, very long blocks, and weights that a run computes.
class MatMulNBits final : public BlockQuantizedMatMul, public EpilogueOperator {
 public:
  explicit MatMulNBits(NodeReader& node)
      : BlockQuantizedMatMul(node), allows_int8_(node.Int("accuracy_level", 0) == kInt8Level) {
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
    RETURN_IF_ERROR(CheckPerChannel(ctx, kBias, "bias", kFloat32, 1));
    RETURN_IF_ERROR(InferOutput(ctx));
    if (ctx.has_input(kResidual)) {
      RETURN_IF_ERROR(CheckInputShape(ctx, kResidual, "the residual", ctx.output(0).shape));
    }
    // Until B's size is known it may be empty, and so may the quantization parameters.
    if (!ctx.input(kWeights).is_static() || IsOmitted(ctx.input(kWeights))) return absl::OkStatus();
    RETURN_IF_ERROR(CheckWeights(ctx));
    if (ctx.has_input(kGroups)) {
      // Some exporters pad g_idx to whole blocks.
      const int64_t padded = blocks() * block_size_;
      const int64_t size = ctx.input(kGroups).size() == padded ? padded : matmul_.k;
      RETURN_IF_ERROR(CheckFlatInput(ctx, kGroups, "g_idx", kInt32, size));
    }
    if (const Tensor* groups = ctx.constant(kGroups)) RETURN_IF_ERROR(CheckGroups(*groups));
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    if (packed_) return PackedKernel(ctx, *packed_);
    const bool omitted = ctx.input(kWeights).size() == 0;
    Kernel kernel = [this, omitted](RunContext& run) {
      RETURN_IF_ERROR(omitted ? WriteBias(run) : MultiplyUnpacked(run));
      float* y = run.output<float>(0);
      const int64_t size = run.output_tensor(0).size();
      if (run.has_input(kResidual)) {
        std::transform(y, y + size, run.input<float>(kResidual), y, std::plus());
      }
      if (HasActivation()) simd::Activate(activation_, y, size, y);
      return absl::OkStatus();
    };
    return std::move(kernel).WithScratch(omitted ? 0 : matmul_.ScratchBytes(ctx.workers()));
  }

  absl::StatusOr<Binding> BindConstants(const NodeInfo& node) const override {
    simd::NBitsMatrix matrix = {.shape = {matmul_.k, matmul_.n, block_size_, bits_}};
    const Tensor* codes = node.constant(kWeights);
    const Tensor* scales = node.constant(kScales);
    const Tensor* zeros = node.constant(kZeros);
    // Infer has not checked the operands if the rank of one is unknown.
    if (!matrix.shape.IsSupported() || codes == nullptr || scales == nullptr ||
        (node.has_input(kZeros) && zeros == nullptr) || node.has_input(kGroups) ||
        !CheckWeights(node).ok()) {
      return Binding{};
    }
    matrix.codes = codes->data<uint8_t>();
    matrix.scales = scales->data<float>();
    if (zeros != nullptr && zeros->dtype() == kFloat32) matrix.float_zeros = zeros->data<float>();
    if (zeros != nullptr && zeros->dtype() == kUint8) matrix.packed_zeros = zeros->data<uint8_t>();
    auto bound = std::make_shared<MatMulNBits>(*this);
    ASSIGN_OR_RETURN(bound->packed_, simd::PackedNBits::Pack(matrix));
    // Like ONNX Runtime, it computes in float32 if the zero points are floats.
    bound->allows_int8_ = allows_int8_ && matrix.float_zeros == nullptr;
    return Binding{bound, {kWeights, kScales, kZeros}};
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    const int axis = ctx.batch_axis(kA);
    for (int i = kWeights; i < ctx.num_inputs(); ++i) {
      const int wanted = i == kResidual ? axis : BatchContext::kNoBatchAxis;
      if (ctx.has_input(i) && ctx.batch_axis(i) != wanted) return std::nullopt;
    }
    if (axis == BatchContext::kNoBatchAxis || axis == ctx.input(kA).rank() - 1) return std::nullopt;
    return axis;
  }

  bool HasActivation() const override { return !activation_.is_none(); }

  bool FuseActivation(const simd::Activation& activation, Node& node) const override {
    auto fused = std::make_shared<MatMulNBits>(*this);
    fused->activation_ = activation;
    node.op = std::move(fused);
    return true;
  }

  bool FuseResidual(const Graph& graph, ValueId residual, Node& node) const override {
    const ValueInfo& term = graph.values[residual];
    const bool is_bias = term.constant && term.rank() == 1 && term.size() == matmul_.n;
    if (is_bias && AddInput(node, kBias, residual)) return true;
    return HasOutputShape(graph, node, residual) && AddInput(node, kResidual, residual);
  }

 private:
  enum Input : uint8_t {
    kA,
    kWeights,
    kScales,
    kZeros,
    kGroups,
    kBias,
    kResidual = kMatMulNBitsResidual
  };

  // The accuracy_level that allows activations to be rounded to int8. The others allow 16-bit
  // floats at most, and run in float32.
  static constexpr int64_t kInt8Level = 4;

  absl::Status CheckPerChannel(const NodeInfo& node, Input input, std::string_view name, DType type,
                               int64_t count) const {
    return CheckFlatInput(node, input, name, type, MultiplySizes(count, matmul_.n));
  }

  absl::Status CheckWeights(const NodeInfo& node) const {
    RETURN_IF_ERROR(CheckPerChannel(node, kWeights, "B", kUint8, channel_bytes()));
    RETURN_IF_ERROR(CheckPerChannel(node, kScales, "scales", kFloat32, blocks()));
    return node.has_input(kZeros) && node.input(kZeros).dtype == kFloat32
               ? CheckPerChannel(node, kZeros, "zero_points", kFloat32, blocks())
               : CheckPerChannel(node, kZeros, "zero_points", kUint8, zero_bytes());
  }

  Kernel PackedKernel(const PrepareContext& ctx, const simd::PackedNBits& b) const {
    const simd::NBitsArgs sizes = {.rows = ctx.input(kA).size() / b.k,
                                   .b = &b,
                                   .activation = activation_,
                                   .quantizes_a = allows_int8_};
    Kernel kernel = [sizes](RunContext& run) {
      simd::NBitsArgs args = sizes;
      args.a = run.input<float>(kA);
      args.c = run.output<float>(0);
      args.bias = run.input<float>(kBias);
      args.residual = run.input<float>(kResidual);
      simd::NBitsGemm(args, run.scratch(), run.parallel());
      return absl::OkStatus();
    };
    if (ctx.has_input(kResidual)) kernel.overwritable_inputs = 1U << kResidual;
    return std::move(kernel).WithScratch(
        simd::NBitsScratchBytes(b, sizes.rows, allows_int8_, ctx.workers()));
  }

  absl::Status MultiplyUnpacked(RunContext& run) const {
    if (run.has_input(kGroups)) RETURN_IF_ERROR(CheckGroups(run.input_tensor(kGroups)));
    return Multiply(
        run, [&](int64_t channel, float* out) { Channel(run, channel).Dequantize(matmul_.k, out); },
        run.input<float>(kBias));
  }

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
  bool allows_int8_;
  simd::Activation activation_;
  std::optional<simd::PackedNBits> packed_;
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

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return BatchAxisOtherThan(ctx, -1);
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
           .note = "2, 4 or 8 bits. accuracy_level 4 rounds activations to int8."});
  ops.Add({.name = "MatMulBnb4",
           .domain = kMicrosoftDomain,
           .versions = {1},
           .types = {kFloat32},
           .min_inputs = 3,
           .max_inputs = 3,
           .make = FromNode<MatMulBnb4>});
}

}  // namespace onnxd
