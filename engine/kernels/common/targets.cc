#include "engine/kernels/common/targets.h"

#include <hwy/targets.h>

namespace onnxd::simd {

std::vector<int64_t> UsableTargets() { return hwy::SupportedAndGeneratedTargets(); }

std::string_view TargetName(int64_t target) { return hwy::TargetName(target); }

}  // namespace onnxd::simd
