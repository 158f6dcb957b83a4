// Turns image files into a graph's pixel_values and pixel_mask.
#pragma once

#include "server/servables/task/task.h"
#include "server/servables/task/task_folder.h"

namespace onnxd {

// The graph's one input of floats with four axes, or null if it has none or several.
const ValueSpec* PixelInput(const ModelSummary& graph);

// timm's pretrained_cfg within config.json, whose keys Optimum moves to the top. Null if absent.
const JsonValue* TimmConfig(const JsonValue& config);

// Sets the task's preprocessor and inputs. Its limits must be set.
void AddImageInput(TaskFolder& folder, Task& task);

}  // namespace onnxd
