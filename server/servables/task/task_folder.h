// Reads a task's files, and keeps track of which were used and what was wrong with them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/graph/report.h"
#include "server/config/task_files.h"

namespace onnxd {

inline constexpr std::string_view kModelConfigFile = "config.json";
// The code of the findings that Blame adds.
inline constexpr std::string_view kUnusableTaskFile = "task-file-unusable";

// A fault becomes a finding, and reading goes on, so that one report names every cause. Faults are
// warnings, since the graph can still be served, unless onnxd.json asks for the task.
class TaskFolder {
 public:
  // The arguments must outlive this object.
  TaskFolder(const TaskFiles& files, std::string graph_name, const TaskSettings& settings,
             Report& report);

  const TaskSettings& settings() const { return settings_; }
  const ModelSummary& graph() const { return report_.summary; }
  // Null if the graph has no such value.
  const ValueSpec* Input(std::string_view name) const;
  const ValueSpec* Output(std::string_view name) const;

  bool Has(std::string_view name);
  // Calls `use` with the file's content or, if there is no such file, with an empty object. An
  // error from `use` is a fault of that file. A file is parsed once, and `use` may change the tree.
  void Read(std::string_view name, absl::FunctionRef<absl::Status(JsonValue&)> use);
  // For a file that Has found.
  void ReadBytes(std::string_view name, absl::FunctionRef<absl::Status(std::string_view)> use);

  // Each does nothing for an OK status.
  void Blame(std::string_view file, const absl::Status& status);
  void BlameGraph(const absl::Status& status) { Blame(graph_name_, status); }
  void BlameSettings(const absl::Status& status);

  void Lacks(std::string_view file) { lacking_.emplace_back(file); }
  void Warn(std::string_view file, std::string_view code, std::string_view message,
            std::string_view advice);

  // Whether no file has been lacking or at fault.
  bool ok() const { return !at_fault_ && lacking_.empty(); }
  // Fills in Report::task. `why_none` explains a folder that is in order but has no task.
  void Summarize(TaskKind kind, std::string_view why_none = {});

 private:
  // Whether the file could be read beside the graph, if nothing else took memory.
  bool FitsTheBudget(std::string_view file) const;

  const TaskFiles& files_;
  const std::string graph_name_;
  const TaskSettings& settings_;
  Report& report_;
  // nullopt for a file that could not be parsed.
  std::map<std::string, std::optional<JsonTree>, std::less<>> trees_;
  std::vector<std::string> used_;
  std::vector<std::string> lacking_;
  bool at_fault_ = false;
};

// Refuses a value that is not a tensor of floating-point numbers with one of these ranks.
absl::Status CheckFloatOutput(const ValueSpec& output, int least_rank, int most_rank);
// The size of the last axis, or kUnknown.
int64_t LastDimension(const ValueSpec& value);

}  // namespace onnxd
