#include "engine/codecs/image_decoder.h"

#include "engine/codecs/formats.h"

namespace onnxd {

absl::StatusOr<ImageHeader> ReadImageHeader(std::string_view file) {
  ASSIGN_OR_RETURN(const ImageFormat format, codecs::IdentifyFormat(file));
  if (format == ImageFormat::kJpeg) return codecs::ReadJpegHeader(file);
  if (format == ImageFormat::kPng) return codecs::ReadPngHeader(file);
  return codecs::ReadWebpHeader(file);
}

absl::StatusOr<Tensor> DecodeImage(std::string_view file, const ImageHeader& header,
                                   const RunControl& control) {
  RETURN_IF_ERROR(control.Check());
  ASSIGN_OR_RETURN(Tensor image,
                   Tensor::Allocate(DType::kUint8, Shape{header.height, header.width, 3}));
  auto* const rgb = image.mutable_data<uint8_t>();
  switch (header.format) {
    case ImageFormat::kJpeg:
      RETURN_IF_ERROR(codecs::DecodeJpeg(file, rgb, control));
      break;
    case ImageFormat::kPng:
      RETURN_IF_ERROR(codecs::DecodePng(file, header, rgb, control));
      break;
    case ImageFormat::kWebp:
      RETURN_IF_ERROR(codecs::DecodeWebp(file, rgb, control));
      break;
  }
  return image;
}

}  // namespace onnxd
