// Chooses the files of a hub's repository that make a model, and downloads them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/config/setting_changes.h"
#include "server/sources/hub.h"
#include "server/sources/pull_folder.h"

namespace onnxd {

struct PullPlan {
  HubSnapshot snapshot;
  std::string graph;
  // By their paths in the folder. Some may be the base model's.
  std::map<std::string, HubFile> task_files;
  // The text of onnxd.json. Empty if none is needed.
  std::string settings;
  // Sentences that tell the user what was chosen.
  std::vector<std::string> notes;
};

// Reads only listings and small files. INVALID_ARGUMENT if no graph can be chosen.
absl::StatusOr<PullPlan> PlanPull(const Hub& hub, const std::string& repository,
                                  const std::string& revision, SettingChanges changes);

using PullProgress = absl::FunctionRef<void(const std::string& name, int64_t done, int64_t total)>;

// Downloads the plan's files and the graph's external data, in the repository's layout.
absl::Status CarryOutPull(const Hub& hub, const PullPlan& plan, PullFolder& folder,
                          PullProgress progress);

}  // namespace onnxd
