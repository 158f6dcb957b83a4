#include "engine/import/nodes/left_out_operators.h"

#include <array>

#include "absl/strings/str_split.h"
#include "engine/graph/operator_registry.h"

namespace onnxd {
namespace {

struct Group {
  std::string_view domain;
  // Separated by spaces. Empty for the whole domain.
  std::string_view names;
  LeftOutReason reason;
};

constexpr std::string_view kExportStandard = "Export the model with standard ONNX operators";

constexpr auto kLeftOut = std::to_array<Group>({
    {"com.microsoft.nchwc",
     "",
     {"ONNX Runtime wrote it with weights in a blocked layout that fits only the CPU it ran on",
      "Use the model as it was before ONNX Runtime optimized it, or save it again with the graph "
      "optimization level ORT_ENABLE_EXTENDED or lower"}},
    {"com.ms.internal.nhwc",
     "",
     {"ONNX Runtime wrote it while changing the layout for one execution provider",
      "Use the model as it was before ONNX Runtime optimized it"}},
    {kMicrosoftDomain,
     "BeamSearch GreedySearch Sampling WhisperBeamSearch BifurcationDetector",
     {"it puts the search loop of text generation inside the graph",
      "Export the encoder and the decoder as plain models, as optimum-cli export onnx and ONNX "
      "Runtime GenAI's model builder do"}},
    {kMicrosoftDomain,
     "PagedAttention SparsePagedAttention VarlenCausalConvWithState VarlenNGramHashMapping "
     "ConvStateReplay GatedDeltaNetStateReplay Mamba2Verify SpeculativePrefixCommit",
     {"it needs ONNX Runtime GenAI's engine for continuous batching or speculative decoding",
      "Export the model for the CPU provider, without paged attention or speculative decoding"}},
    {kMicrosoftDomain,
     "BiasAdd BiasSoftmax BiasSplitGelu DecoderAttention DecoderMaskedSelfAttention "
     "DynamicSparseAttention FusedMatMulActivation GatedRelativePositionBias GemmFastGelu "
     "GemmFloat8 GemmaRotaryEmbedding GroupNorm HyperConnectionLowRankMix LongformerAttention "
     "MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight MatMulNBitsMlp MatMulNBitsQLoRA "
     "MatMulNBitsQkv NhwcConv PackedAttention PackedMultiHeadAttention "
     "PackedSparseAttentionIndexer PackedSparseAttentionIndexerMerge RMSNormRotary "
     "RelativePositionBias RemovePadding RestorePadding RouterGateUpProj SkipGroupNorm "
     "SparseAttentionIndexer SwiGLU DequantizeWithOrder QuantizeWithOrder QOrderedAttention "
     "QOrderedGelu QOrderedLayerNormalization QOrderedLongformerAttention QOrderedMatMul",
     {"it is written only for GPUs, and ONNX Runtime has no CPU kernel for it either",
      "Export or optimize the model for the CPU provider, or use it as it was before it was "
      "optimized"}},
    {kMicrosoftDomain,
     "ComplexMul ComplexMulConj Rfft Irfft",
     {"ONNX Runtime has no CPU kernel for it either",
      "Export the model for opset 17 or later, whose DFT operator does Fourier transforms"}},
    {kMicrosoftDomain,
     "BiasDropout BitmaskBiasDropout BitmaskDropout IsAllFinite TorchEmbedding QuantizeBFP "
     "DequantizeBFP",
     {"it belongs to training, and onnxd only infers", "Export the model for inference"}},
    {kMicrosoftDomain,
     "EPContext Snpe",
     {"it holds a graph that was compiled for one accelerator",
      "Use the model that it was compiled from"}},
    {kMicrosoftDomain,
     "GatherPacked MatMulPacked MoEPacked MatMulFpQ4",
     {"its weights are an opaque blob in one kernel's layout",
      "Quantize the float model to MatMulNBits and GatherBlockQuantized instead"}},
    {kMicrosoftDomain,
     "SparseToDenseMatMul",
     {"its input is a sparse tensor, which the inference protocol cannot carry",
      "Export the model with a dense input and MatMul"}},
    {kMicrosoftDomain,
     "BranchwiseRMSNorm HyperConnectionPreMix HyperConnectionPostMix EngramGate NGramHashMapping",
     {"it fuses a hyper-connection or Engram layer, which onnxd runs only in its unfused form",
      kExportStandard}},
    {kMicrosoftDomain,
     "AttnLSTM MaxpoolWithMask WordConvEmbedding MulInteger ReduceSumInteger SampleOp",
     {"no current exporter or optimizer writes it", kExportStandard}},
    {kOnnxDomain,
     "DisentangledAttention_TRT EfficientNMS_TRT MultilevelCropAndResize_TRT PyramidROIAlign_TRT",
     {"it is a TensorRT plugin", "Use the model as it was before it was prepared for TensorRT"}},
    {kOnnxDomain,
     "MemcpyFromHost MemcpyToHost",
     {"ONNX Runtime wrote it while optimizing the model for a GPU",
      "Use the model as it was before ONNX Runtime optimized it"}},
});

}  // namespace

std::optional<LeftOutReason> FindLeftOutOperator(std::string_view domain, std::string_view name) {
  for (const Group& group : kLeftOut) {
    if (group.domain != domain) continue;
    for (const std::string_view listed : absl::StrSplit(group.names, ' ')) {
      if (listed.empty() || listed == name) return group.reason;
    }
  }
  return std::nullopt;
}

}  // namespace onnxd
