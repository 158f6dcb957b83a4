// What an ensemble's load knows about one of its members.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "server/config/serving_config.h"
#include "server/servables/task_info.h"

namespace onnxd {

// Ensembles may nest this deep, the outermost included.
inline constexpr int kMaxEnsembleDepth = 16;

struct MemberInfo {
  // Why the ensemble cannot use it: NOT_FOUND if it is missing or did not load, and
  // FAILED_PRECONDITION for a cycle or for nesting that is too deep.
  absl::Status status;
  bool is_ensemble = false;
  // Unknown for a version that loads on demand and has not been loaded yet.
  std::optional<ServingConfig> signature;
  std::optional<TaskInfo> task;
};

}  // namespace onnxd
