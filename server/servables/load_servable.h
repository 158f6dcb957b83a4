// Makes the right kind of servable from a version's files.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "engine/model.h"
#include "server/config/serving_config.h"
#include "server/servables/servable.h"
#include "server/store/layout.h"
#include "server/store/used_files.h"

namespace onnxd {

class Scheduler;

// What is the same for every model of a server.
struct ServableOptions {
  LoadOptions load;
  ConfigDefaults config_defaults;
  // It must outlive the servables. With none, models can only be checked, and their samples run on
  // the calling thread.
  Scheduler* scheduler = nullptr;
};

// The version to load.
struct ServableSource {
  const ModelFolder& model;
  // If the model has no such version, that is a finding.
  int64_t version = 0;
  // As the file has it. Nothing if it could not be parsed; the model is then still checked.
  std::optional<ServingConfig> config;
  // The config's name in findings, and the folder of the files that it names.
  std::string_view config_name;
  Path config_folder;
  bool run_samples = false;
  // Off, only the report is wanted.
  bool serve = true;
  std::shared_ptr<ModelStats> stats;
  // Stops the load.
  RunControl control;
};

// `report` comes with the findings about the config, and gains the others. Each file is added to
// `files` before it is read. The result is null if there is an error, or `serve` is off.
std::shared_ptr<Servable> LoadServable(ServableSource source, const ServableOptions& options,
                                       Report& report, UsedFiles& files);

}  // namespace onnxd
