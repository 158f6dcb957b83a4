#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/model.h"
#include "server/config/serving_config.h"
#include "server/servables/task_info.h"
#include "server/store/upload.h"

namespace onnxd {

class ModelFinder;
class ResponseCache;

enum class ControlMode : uint8_t {
  kAuto,      // Loads everything, polls, and allows every change.
  kNone,      // Loads everything once, and refuses every change.
  kExplicit,  // Loads what it is asked to, and does not poll. An upload counts as a load.
  kPoll,      // As kAuto, but refuses Load and Unload, as Triton does.
  kOnDemand,  // As kAuto, but loads a version when it is needed, and evicts others to make room.
};

struct RegistryOptions {
  // A store or Triton repository (made if it is missing), a folder of version folders, a folder
  // that holds one .onnx file, or such a file. The last three hold one model and take no uploads.
  std::string root;
  // The model's name if `root` holds a single model. Defaults to the name of the file or folder.
  std::string model_name;
  // Models served from files outside the store, such as the demo, as a map from name to path. A
  // model of the same name in the store takes precedence.
  std::map<std::string, std::string> extra_models;

  ControlMode control_mode = ControlMode::kAuto;
  // What kExplicit and kOnDemand load at the start; "*" is everything.
  std::vector<std::string> startup_models;
  // Zero turns polling off.
  std::chrono::milliseconds poll_interval{1000};
  // If above zero, each upload deletes the model's older uploaded versions, keeping this many of
  // the newest and any that are being served.
  int64_t keep_versions = 0;

  UploadLimits upload_limits;
  LoadOptions load;

  // The second and later repositories. A new model is uploaded to `root`.
  std::vector<std::string> more_roots;
  // If set, a model's configs/<config_name>.pbtxt is preferred to its config.pbtxt.
  std::string config_name;
  ConfigDefaults config_defaults;
  // How many models load at once at the start, but no more than there are threads.
  int64_t load_threads = 4;
  TaskLimits task_limits;
  // As in ServableOptions.
  ModelFinder* finder = nullptr;
  // Null if the server has no response cache.
  std::shared_ptr<ResponseCache> cache;
};

}  // namespace onnxd
