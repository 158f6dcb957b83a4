// QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear.
#include "engine/graph/operator_registry.h"
#include "engine/ops/quantized/linear_quantizer.h"

namespace onnxd {
namespace {

// An attribute value of 0 means that the type is inferred from the inputs.
DType ReadOptionalType(NodeReader& node, std::string_view name) {
  return node.Int(name, 0) == 0 ? DType::kUndefined : node.ElementType(name);
}

template <bool kQuantizes>
OperatorOr MakeQuantizer(NodeReader& node) {
  const LinearQuantizer::Options options = {.quantizes = kQuantizes,
                                            .axis = node.Int("axis", 1),
                                            .block_size = node.Int("block_size", 0),
                                            .output_type = ReadOptionalType(node, "output_dtype"),
                                            .precision = ReadOptionalType(node, "precision"),
                                            .saturate = node.Bool("saturate", true)};
  if (options.block_size < 0) {
    return Invalid("block_size must not be negative, but is %d", options.block_size);
  }
  return std::make_shared<LinearQuantizer>(options);
}

// The range is that of the whole tensor, so the samples of a batch are not independent.
class DynamicQuantizeLinear final : public ImageOperator {
 public:
  DType OutputType(const NodeInfo& /*node*/, int output) const override {
    return output == 1 ? DType::kFloat32 : DType::kUint8;
  }

  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    if (ctx.input(0).has_rank) ctx.set_output_shape(0, ctx.input(0).shape);
    ctx.set_output_shape(1, {});
    ctx.set_output_shape(2, {});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return Kernel([](RunContext& run) {
             uint8_t* out = run.has_output(0) ? run.output<uint8_t>(0) : run.scratch<uint8_t>();
             const simd::Int8Quantization quantization =
                 QuantizeDynamically(run.input_tensor(0).values<float>(), out, run.parallel());
             if (run.has_output(1)) *run.output<float>(1) = quantization.scale;
             if (run.has_output(2)) *run.output<uint8_t>(2) = quantization.zero_point;
             return absl::OkStatus();
           })
        .WithScratch(ctx.has_output(0) ? 0 : ctx.input(0).size());
  }

  OperatorPtr InChannelsLast(const NodeInfo& /*node*/) const override {
    return std::make_shared<DynamicQuantizeLinear>();
  }
};

}  // namespace

void RegisterQuantizeOps(OperatorRegistry& ops) {
  for (OperatorSpec spec :
       {OperatorSpec{.name = "QuantizeLinear", .make = MakeQuantizer<true>},
        OperatorSpec{.name = "DequantizeLinear", .make = MakeQuantizer<false>}}) {
    spec.versions = {10, 13, 19, 21, 23, 24, 25, 28};
    spec.min_inputs = 2;
    spec.max_inputs = 3;
    ops.Add(spec);
    spec.domain = kMicrosoftDomain;
    spec.versions = {1};
    ops.Add(spec);
  }
  ops.Add({.name = "DynamicQuantizeLinear",
           .versions = {11},
           .types = {DType::kFloat32},
           .make = [](NodeReader&) { return std::make_shared<DynamicQuantizeLinear>(); }});
}

}  // namespace onnxd
