#pragma once

#include "server/config/serving_config.h"
#include "server/servables/task_info.h"

namespace onnxd {

// What clients are shown of a model with a task: the graph's config, with the parameters task,
// task_inputs, task_outputs and, for a classifier, class_labels.scores. The tensors stay the
// graph's unless onnxd.json asks for the task's, since perf_analyzer sends every listed input.
ServingConfig TaskSignature(const TaskInfo& task, ServingConfig graph);

inline constexpr std::string_view kScoreLabelsParameter = "class_labels.scores";

}  // namespace onnxd
