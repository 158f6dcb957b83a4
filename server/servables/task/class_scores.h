// What the heads that classify have in common: the logits, their labels, and their scores.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "server/servables/task/task.h"
#include "server/servables/task/task_folder.h"

namespace onnxd {

// The output "logits", or else the graph's first. Null for a graph with no outputs.
const ValueSpec* LogitsOutput(const TaskFolder& folder);

// The classes' names, from config.json. `classes` is how many the graph has, or kUnknown.
absl::StatusOr<std::vector<std::string>> ReadClassLabels(const JsonValue& config, int64_t classes);

// Checks that the logits have `rank` axes, and sets the task's labels and graph output. The graph
// has `unnamed_classes` more classes than labels.
void AddLogits(TaskFolder& folder, int rank, int unnamed_classes, Task& task);

// Refuses a result that is not [1,rows,columns] with at least `least_rows` rows.
absl::Status CheckRows(const Tensor& output, int64_t least_rows, int64_t columns);

// Replaces one row of logits with its scores.
void ApplyScoreFunction(ScoreFunction function, std::span<float> values);

// The first position of the highest score.
int64_t BestClass(std::span<const float> scores);

}  // namespace onnxd
