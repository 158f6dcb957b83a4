// Recognizes a generator among a version's files, and loads it.
#pragma once

#include <optional>

#include "server/config/task_files.h"
#include "server/servables/generation/generator.h"
#include "server/servables/load_servable.h"

namespace onnxd {

struct GeneratorGraphs {
  DecoderFiles files;
  // Whether there are several graphs, and nothing asks for the tensors of one. The task is then the
  // model's signature, and the model is refused without it.
  bool only_together = false;
};

// Returns nullopt unless `graph`, the version's main graph, should generate. It reads no weights.
// `source` must have a config.
std::optional<GeneratorGraphs> FindGenerator(const ServableSource& source, const Path& graph,
                                             const TaskFiles& task_files, UsedFiles& used);

// `report` is that of the main graph. It gains the task, or else the reasons why there is none.
std::optional<Generator> LoadGenerator(GeneratorGraphs graphs, const TaskFiles& task_files,
                                       const TaskSettings& settings, const LoadOptions& load,
                                       const TaskLimits& limits, Report& report);

}  // namespace onnxd
