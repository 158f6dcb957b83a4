// Serves a task in front of its graph, which still takes its own tensors.
#pragma once

#include <memory>

#include "server/scheduler/scheduler.h"
#include "server/servables/servable.h"
#include "server/servables/task/task.h"

namespace onnxd {

// The scheduler must outlive the requests.
std::shared_ptr<Servable> MakeTaskServable(Task task, std::shared_ptr<Servable> graph,
                                           Scheduler& scheduler);

}  // namespace onnxd
