#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/config/serving_config.h"
#include "server/store/layout.h"

namespace onnxd {

// Calls `take` with each version that should be served, the active one first. If the policy asks
// for the latest versions and `take` reports that one cannot be served, the next older version is
// tried instead.
void SelectVersions(const ModelFolder& model, const VersionPolicy& policy, int64_t pin,
                    absl::FunctionRef<bool(int64_t version)> take);

}  // namespace onnxd
