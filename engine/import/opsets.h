#pragma once

#include <cstdint>

namespace onnxd {

// The newest file format that the importer knows.
inline constexpr int64_t kMaxIrVersion = 13;

}  // namespace onnxd
