// Serves an ensemble. It has no queue and no thread: each step is an ordinary request to its
// member, and the thread that delivers a step's reply submits the steps that this makes ready.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/scheduler/scheduler.h"
#include "server/servables/ensemble/wiring.h"
#include "server/servables/model_finder.h"

namespace onnxd {

class ResponseCache;

struct EnsemblePlan {
  std::string name;
  // The config, with each tensor's `reshape` in place of its dims.
  ServingConfig inner;
  Wiring wiring;
  // For each step, whether its model was an ensemble at load. Only a hint.
  std::vector<bool> nested;
};

// The finder and the scheduler must outlive the requests. `cache` is null if the server has none.
std::shared_ptr<Servable> MakeEnsembleServable(ServingConfig config, EnsemblePlan plan,
                                               ModelFinder& finder, Scheduler& scheduler,
                                               std::shared_ptr<ModelStats> stats,
                                               std::shared_ptr<ResponseCache> cache);

// `ensemble` must come from MakeEnsembleServable.
const EnsemblePlan& PlanOf(const Servable& ensemble);

}  // namespace onnxd
