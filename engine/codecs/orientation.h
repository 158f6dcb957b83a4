#pragma once

#include <string_view>

#include "engine/codecs/image_decoder.h"

namespace onnxd::codecs {

// The orientation in an EXIF record or, if that has none, in an XMP packet. Either may be empty.
// Metadata that cannot be read leaves the image as it is stored.
Orientation ReadOrientation(std::string_view exif, std::string_view xmp);

}  // namespace onnxd::codecs
