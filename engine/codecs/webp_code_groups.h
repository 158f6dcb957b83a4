#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"

namespace onnxd::codecs {

// The number of prefix code groups in a lossless WebP stream (RFC 9649, section 3). libwebp builds
// up to 20 KiB of tables for each, and a file of 300 kB can have 65,536 of them. So the memory that
// decoding takes cannot be told from the image's size.
absl::StatusOr<int64_t> CountCodeGroups(std::string_view stream, const RunControl& control);

}  // namespace onnxd::codecs
