#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/config/serving_config.h"
#include "server/store/layout.h"

namespace onnxd {

// Offers `take` the versions that should be served, the active one first. Where the policy asks for
// the latest and `take` says that one cannot be served, the next older is offered in its place.
void SelectVersions(const ModelFolder& model, const VersionPolicy& policy, int64_t pin,
                    absl::FunctionRef<bool(int64_t version)> take);

}  // namespace onnxd
