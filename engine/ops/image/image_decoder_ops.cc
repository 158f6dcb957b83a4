// ImageDecoder.
#include "engine/codecs/image_decoder.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

enum class PixelFormat : uint8_t { kRgb, kBgr, kGrayscale };

class ImageDecoder final : public Operator {
 public:
  explicit ImageDecoder(NodeReader& node)
      : format_(
            node.Choice<PixelFormat>("pixel_format", {{"RGB", PixelFormat::kRgb},
                                                      {"BGR", PixelFormat::kBgr},
                                                      {"Grayscale", PixelFormat::kGrayscale}})) {}

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckRank(ctx.input(0), "encoded_stream", 1, 1));
    ctx.set_output_shape(0, Shape{kUnknown, kUnknown, channels()});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const override {
    return [this](RunContext& run) { return Run(run); };
  }

 private:
  int64_t channels() const { return format_ == PixelFormat::kGrayscale ? 1 : 3; }

  static absl::StatusOr<Tensor> Decode(const Tensor& stream, const RunControl& control) {
    const std::string_view file(stream.data<char>(), stream.size());
    ASSIGN_OR_RETURN(const ImageHeader header, ReadImageHeader(file));
    return DecodeImage(file, header, control);
  }

  absl::Status Run(RunContext& run) const {
    const absl::StatusOr<Tensor> image = Decode(run.input_tensor(0), run.environment().control);
    // ONNX specifies an empty image for a stream that is not a valid file. A valid file of a format
    // that onnxd lacks stays an error.
    if (absl::IsInvalidArgument(image.status()))
      return run.AllocateOutput(0, DType::kUint8, Shape{0, 0, channels()}).status();
    RETURN_IF_ERROR(image.status());
    if (format_ == PixelFormat::kRgb) return run.SetOutput(0, *image);

    ASSIGN_OR_RETURN(
        Tensor* const output,
        run.AllocateOutput(0, DType::kUint8, Shape{image->dim(0), image->dim(1), channels()}));
    const auto* rgb = image->data<uint8_t>();
    auto* to = output->mutable_data<uint8_t>();
    const int64_t pixels = image->size() / 3;
    for (int64_t i = 0; i < pixels; ++i, rgb += 3) {
      if (i % (1 << 20) == 0) RETURN_IF_ERROR(run.CheckInterrupt());
      if (format_ == PixelFormat::kBgr) {
        to = std::reverse_copy(rgb, rgb + 3, to);
      } else {
        // ITU-R 601 luma in 16-bit fixed point, as in Pillow, which ONNX's reference calls.
        *to++ = (19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 32768) >> 16;
      }
    }
    return absl::OkStatus();
  }

  PixelFormat format_;
};

}  // namespace

void RegisterImageDecoderOps(OperatorRegistry& ops) {
  ops.Add({.name = "ImageDecoder",
           .versions = {20},
           .make = FromNode<ImageDecoder>,
           .note = "JPEG, PNG and WebP. A file of another format fails the run."});
}

}  // namespace onnxd
