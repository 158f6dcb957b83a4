#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "engine/graph/report.h"
#include "server/servables/servable.h"

namespace onnxd {

class TrialSwitch;
class VersionSlot;

// One loaded version of a model. It never changes once it is published. A request holds it from
// admission to reply, so a swap or an unload fails no request.
struct ModelVersion {
  std::string name;
  int64_t version = 0;
  // The model's report, with the findings about its config and labels added.
  Report report;
  std::shared_ptr<Servable> servable;
  // Shared with the earlier and later loads of this version.
  std::shared_ptr<ModelStats> stats;
  std::chrono::system_clock::time_point loaded_at = std::chrono::system_clock::now();
  // The model's canary or shadow, if it has one now. Shared by all its versions.
  std::shared_ptr<const TrialSwitch> trial;
  // Set if this only stands in for a version that loads on demand. Its servable then runs nothing,
  // and Registry::Use gives the version itself.
  std::shared_ptr<VersionSlot> slot;

  const ServingConfig& config() const { return servable->signature(); }
};

using ModelVersionPtr = std::shared_ptr<const ModelVersion>;

}  // namespace onnxd
