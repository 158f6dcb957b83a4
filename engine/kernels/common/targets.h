#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace onnxd::simd {

// The instruction sets that are both compiled in and present on this CPU, best first, as Highway's
// target bits. Kernels run on the first.
std::vector<int64_t> UsableTargets();

// The target's name, such as "AVX2".
std::string_view TargetName(int64_t target);

}  // namespace onnxd::simd
