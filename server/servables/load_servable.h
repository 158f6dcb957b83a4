// Makes the right kind of servable from a version's files.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "engine/model.h"
#include "server/config/serving_config.h"
#include "server/servables/servable.h"
#include "server/store/layout.h"
#include "server/store/used_files.h"

namespace onnxd {

class ModelFinder;
class ResponseCache;
class Scheduler;
struct MemberInfo;

// The options that all models of a server share.
struct ServableOptions {
  LoadOptions load;
  ConfigDefaults config_defaults;
  // The scheduler must outlive the servables. If null, models can only be checked, and their
  // samples run on the calling thread.
  Scheduler* scheduler = nullptr;
  TaskLimits task_limits;
  // Outlives the servables' requests. Null if models can only be checked.
  ModelFinder* finder = nullptr;
  // Whether a load ends with a run on zeros. It is off when a request is waiting for the load.
  bool warm_up = true;
  // Null if the server has none.
  std::shared_ptr<ResponseCache> cache;
};

// The version to load.
struct ServableSource {
  const ModelFolder& model;
  // If the model has no such version, that is a finding.
  int64_t version = 0;
  // The config as parsed from the file. nullopt if parsing failed; the model is then still checked.
  std::optional<ServingConfig> config;
  // The config's name in findings, and the folder of the files that it names.
  std::string_view config_name;
  Path config_folder;
  bool run_samples = false;
  // If false, only the report is produced.
  bool serve = true;
  std::shared_ptr<ModelStats> stats;
  // Cancels the load.
  RunControl control;
  // For an ensemble: what is known of each step's model.
  std::span<const MemberInfo* const> members;
  // If set, it receives the signature and the task, even if `serve` is off.
  MemberInfo* description = nullptr;
};

// On entry `report` holds the findings about the config; the load adds its own. Each file is added
// to `files` before it is read. The result is null if there is an error, or `serve` is off.
std::shared_ptr<Servable> LoadServable(ServableSource source, const ServableOptions& options,
                                       Report& report, UsedFiles& files);

}  // namespace onnxd
