#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "engine/model.h"
#include "server/config/serving_config.h"

namespace onnxd {

// One loaded version of a model. It never changes once it is published. A request holds it from
// admission to reply, so a swap or an unload fails no request.
struct ModelVersion {
  std::string name;
  int64_t version = 0;
  std::shared_ptr<const Model> model;
  ServingConfig config;
  // The model's report, with the findings about its config and labels added.
  Report report;
  // Whatever RegistryHooks::attach returned: a place for the queue and the statistics.
  std::shared_ptr<void> attachment;
};

using ModelVersionPtr = std::shared_ptr<const ModelVersion>;

}  // namespace onnxd
