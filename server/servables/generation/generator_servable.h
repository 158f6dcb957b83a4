// Serves a generator in front of its decoder's graph.
#pragma once

#include <memory>

#include "server/scheduler/scheduler.h"
#include "server/servables/generation/generator.h"
#include "server/servables/servable.h"

namespace onnxd {

// Requests with the graph's own tensors go to `graph`. The scheduler must outlive the requests.
std::shared_ptr<Servable> MakeGeneratorServable(Generator generator,
                                                std::shared_ptr<Servable> graph,
                                                Scheduler& scheduler,
                                                std::shared_ptr<ModelStats> stats);

}  // namespace onnxd
