// Serves a stateless graph: queues its requests, merges them into batches, and runs them.
#pragma once

#include <memory>

#include "engine/model.h"
#include "server/scheduler/scheduler.h"
#include "server/servables/servable.h"

namespace onnxd {

// `config` must have been through FitConfigToGraph. The scheduler must outlive the requests.
std::shared_ptr<Servable> MakeGraphServable(std::shared_ptr<const Model> model,
                                            ServingConfig config, Scheduler& scheduler,
                                            std::shared_ptr<ModelStats> stats);

}  // namespace onnxd
