// Turns texts into a graph's input_ids, attention_mask, token_type_ids and position_ids.
#pragma once

#include "server/servables/task/task.h"
#include "server/servables/task/task_folder.h"
#include "server/servables/task/text_model.h"

namespace onnxd {

// Sets the task's preprocessor, inputs and token limit. Its kind and limits must be set.
void AddTextInput(TaskFolder& folder, TextModel model, Task& task);

}  // namespace onnxd
