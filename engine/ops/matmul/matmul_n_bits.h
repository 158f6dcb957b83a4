#pragma once

namespace onnxd {

// The input through which rewrites give a MatMulNBits node a residual of its output's shape.
inline constexpr int kMatMulNBitsResidual = 6;

}  // namespace onnxd
