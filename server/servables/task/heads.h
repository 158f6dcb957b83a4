// The head of each task. Each function sets the task's head, its outputs and the graph's outputs
// that it reads, or else tells the folder what is wrong.
#pragma once

#include "server/servables/task/task.h"
#include "server/servables/task/task_folder.h"
#include "server/servables/task/text_model.h"

namespace onnxd {

void AddEmbeddingHead(TaskFolder& folder, Task& task);
// For reranking, and for classifying texts or images.
void AddClassifierHead(TaskFolder& folder, Task& task);
void AddEntityHead(TaskFolder& folder, const TextModel& model, Task& task);
void AddDetectionHead(TaskFolder& folder, Task& task);

}  // namespace onnxd
