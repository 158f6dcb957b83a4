// NumPy's .npy files, for the element types that NumPy and ONNX share.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// Accepts either byte order, Fortran order, and both byte and Unicode strings, but no pickled
// objects.
absl::StatusOr<Tensor> ParseNpy(std::string_view bytes);

// Strings are written as bytes.
absl::StatusOr<std::string> SerializeNpy(const Tensor& tensor);

}  // namespace onnxd
