#pragma once

#include <string_view>

namespace onnxd {

// This release: "1.2.3".
std::string_view ServerVersion();

}  // namespace onnxd
