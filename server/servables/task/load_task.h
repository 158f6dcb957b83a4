// Finds a model's task in its folder.
#pragma once

#include <optional>
#include <string>

#include "engine/graph/report.h"
#include "server/config/task_files.h"
#include "server/servables/task/task.h"

namespace onnxd {

class TaskFolder;

// `report` must have the graph's summary. It gains the findings, and Report::task. A graph that
// takes neither token ids nor an image has no task, and no file is looked for.
std::optional<Task> LoadTask(const TaskFiles& files, std::string graph_name,
                             const TaskSettings& settings, const TaskLimits& limits,
                             Report& report);

// Warns of each setting in onnxd.json that the task `kind` does not use.
void WarnOfIdleSettings(TaskFolder& folder, TaskKind kind);

}  // namespace onnxd
