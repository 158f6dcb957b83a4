// The flags of features that are off until they are asked for: the access log, traces, the response
// cache and shared memory.
#pragma once

#include <vector>

#include "server/cli/commands/serve_settings.h"

namespace onnxd {

std::vector<Flag> FeatureFlags(ServeSettings& settings);

// Triton's older spellings of the same settings.
std::vector<Flag> OlderFeatureFlags(ServeSettings& settings);

}  // namespace onnxd
