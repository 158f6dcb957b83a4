// The files around a graph that say what it is for: config.json, tokenizer.json and the like.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/common/json_reader.h"
#include "server/config/task_settings.h"
#include "server/store/layout.h"
#include "server/store/used_files.h"

namespace onnxd {

inline constexpr int64_t kMaxTaskFileBytes = 64 << 20;

// Where a version's task files may be, in order: beside `graph` if that is given, in the version's
// folder, and in the model's. A model that is one file has none, unless it lies in an export.
std::vector<Path> TaskFolders(const ModelFolder& model, int64_t version, const Path& graph = {});

class TaskFiles {
 public:
  // Each path that is looked for is added to `used`, which must outlive this object.
  TaskFiles(std::vector<Path> folders, UsedFiles& used)
      : folders_(std::move(folders)), used_(used) {}

  // The path of `name` in the first folder that has it, or NOT_FOUND.
  absl::StatusOr<Path> Find(std::string_view name) const;
  absl::StatusOr<std::string> Read(std::string_view name) const;
  absl::StatusOr<JsonTree> ReadJson(std::string_view name) const;

 private:
  std::vector<Path> folders_;
  UsedFiles& used_;
};

// The defaults if there is no onnxd.json.
absl::StatusOr<TaskSettings> ReadTaskSettings(const TaskFiles& files);

}  // namespace onnxd
