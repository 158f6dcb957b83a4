#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// One floating-point tensor of a .safetensors file, as float32.
absl::StatusOr<Tensor> ReadSafetensor(std::string_view file, std::string_view name);

// `tensor` must be float16, bfloat16, float32 or float64.
absl::StatusOr<Tensor> AsFloat32(const Tensor& tensor);

}  // namespace onnxd
