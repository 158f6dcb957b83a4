// What the loader of a generator knows when it makes the model's JobFactory.
#pragma once

#include <cstdint>

#include "engine/decoder.h"
#include "server/servables/task/task_folder.h"
#include "server/servables/task_info.h"
#include "server/store/graph_choice.h"

namespace onnxd {

// The argument of MakeTextJobs and MakeSpeechJobs. Each returns a shared_ptr<const JobFactory>,
// which is used only if `files` is ok() afterwards, and must not refer to this object.
struct GeneratorFolder {
  // Reads the task's files, takes the findings, and has the settings of onnxd.json.
  TaskFolder& files;
  const DecoderInfo& decoder;
  TaskLimits limits;
  // The most tokens that one sequence's cache may hold, and so TaskInfo::max_tokens. It is the
  // least of what the graph, config.json, genai_config.json and onnxd.json allow, and at least 1.
  int64_t max_tokens = 0;
};

}  // namespace onnxd
