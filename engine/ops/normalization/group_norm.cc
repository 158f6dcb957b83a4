#include "engine/ops/normalization/group_norm.h"

#include "engine/kernels/reduction/group_norm.h"
#include "engine/ops/image/layout.h"

namespace onnxd {

absl::Status ChannelsLastGroupNorm::Infer(InferContext& ctx) const {
  const ValueInfo& x = ctx.input(0);
  RETURN_IF_ERROR(CheckIsImage(x));
  if (IsKnown(x.dim(-1)) && x.dim(-1) % groups_ != 0) {
    return Invalid("%d channels cannot be cut into %d groups", x.dim(-1), groups_);
  }
  for (const int i : {1, 2}) {
    if (!SurelyDiffer(ctx.input(i).size(), x.dim(-1))) continue;
    return Invalid("the %s needs %d elements, one for each channel, but has %d",
                   i == 1 ? "scale" : "bias", x.dim(-1), ctx.input(i).size());
  }
  ctx.set_output_shape(0, x.shape);
  return absl::OkStatus();
}

Kernel ChannelsLastGroupNorm::Prepare(const PrepareContext& ctx) const {
  const ValueInfo& x = ctx.input(0);
  const simd::GroupNormalization norm = {
      x.dim(0), x.size() / x.dim(0) / x.dim(-1), x.dim(-1), groups_, epsilon_, activation_};
  return Kernel([norm](RunContext& run) {
           norm.Run(run.input<float>(0), run.input<float>(1), run.input<float>(2),
                    run.output<float>(0), run.scratch(), run.parallel());
           return run.CheckInterrupt();
         })
      .WithScratch(norm.ScratchBytes())
      .MayOverwrite(0);
}

std::optional<int> ChannelsLastGroupNorm::BatchAxis(const BatchContext& ctx, int) const {
  return BatchAxisOfImages(ctx);
}

bool ChannelsLastGroupNorm::FuseActivation(const simd::Activation& activation, Node& node) const {
  auto fused = std::make_shared<ChannelsLastGroupNorm>(*this);
  fused->activation_ = activation;
  node.op = std::move(fused);
  return true;
}

}  // namespace onnxd
