// The decoder of each format, for image_decoder.cc. Each takes a file with the right signature.
#pragma once

#include <cstdint>
#include <string_view>

#include "engine/base/status.h"
#include "engine/codecs/image_decoder.h"

namespace onnxd::codecs {

absl::StatusOr<ImageFormat> IdentifyFormat(std::string_view file);

absl::StatusOr<ImageHeader> ReadJpegHeader(std::string_view file);
absl::StatusOr<ImageHeader> ReadPngHeader(std::string_view file);
absl::StatusOr<ImageHeader> ReadWebpHeader(std::string_view file);

// These write every byte of `rgb`, which is [height,width,3] by the file's header.
absl::Status DecodeJpeg(std::string_view file, uint8_t* rgb, const RunControl& control);
absl::Status DecodePng(std::string_view file, const ImageHeader& header, uint8_t* rgb,
                       const RunControl& control);
absl::Status DecodeWebp(std::string_view file, uint8_t* rgb, const RunControl& control);

inline absl::Status CutShort(std::string_view format, std::string_view file) {
  return Invalid("the %s file is cut short: it ends after %d bytes, before the image does", format,
                 file.size());
}

inline absl::Status Damaged(std::string_view format, std::string_view cause) {
  return Invalid("the %s file is damaged: %s", format, cause);
}

}  // namespace onnxd::codecs
