#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// Decodes base64 text, or a data: URL, into a scalar of BYTES. `kind` is for messages: "an image
// file".
absl::StatusOr<Tensor> DecodeBase64File(std::string_view text, std::string_view kind);

}  // namespace onnxd
