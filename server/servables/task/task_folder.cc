#include "server/servables/task/task_folder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/transient_faults.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

const ValueSpec* Named(const std::vector<ValueSpec>& values, std::string_view name) {
  const auto found = std::ranges::find(values, name, &ValueSpec::name);
  return found == values.end() ? nullptr : &*found;
}

}  // namespace

TaskFolder::TaskFolder(const TaskFiles& files, std::string graph_name, const TaskSettings& settings,
                       Report& report)
    : files_(files), graph_name_(std::move(graph_name)), settings_(settings), report_(report) {}

const ValueSpec* TaskFolder::Input(std::string_view name) const {
  return Named(graph().inputs, name);
}

const ValueSpec* TaskFolder::Output(std::string_view name) const {
  return Named(graph().outputs, name);
}

bool TaskFolder::Has(std::string_view name) {
  const absl::Status found = files_.Find(name).status();
  if (!absl::IsNotFound(found)) Blame(name, found);
  return found.ok();
}

void TaskFolder::Read(std::string_view name, absl::FunctionRef<absl::Status(JsonValue&)> use) {
  const auto [entry, is_new] = trees_.try_emplace(std::string(name));
  std::optional<JsonTree>& tree = entry->second;
  if (is_new) {
    absl::StatusOr<JsonTree> read = files_.ReadJson(name);
    if (read.ok()) {
      tree = *std::move(read);
      used_.emplace_back(name);
    } else if (absl::IsNotFound(read.status())) {
      tree = JsonTree{.root = {JsonValue::Object()}};
    } else {
      Blame(name, read.status());
    }
  }
  if (tree) Blame(name, use(tree->root));
}

void TaskFolder::ReadBytes(std::string_view name,
                           absl::FunctionRef<absl::Status(std::string_view)> use) {
  const absl::StatusOr<std::string> content = files_.Read(name);
  used_.emplace_back(name);
  Blame(name, content.ok() ? use(*content) : content.status());
}

bool TaskFolder::FitsTheBudget(std::string_view file) const {
  // The tree of a large tokenizer.json takes nearly this many times the file while it is read.
  constexpr int64_t kTreeBytesPerByte = 20;
  const int64_t bytes = Stat(files_.Find(file).value_or(Path())).value_or(FileInfo{}).bytes;
  return kTreeBytesPerByte * bytes + graph().parameter_bytes < MemoryBudget();
}

void TaskFolder::Blame(std::string_view file, const absl::Status& status) {
  if (status.ok()) return;
  at_fault_ = true;
  FileFindings findings(file, report_.findings);
  // A passing fault fails the load, which is then tried again.
  const bool may_pass =
      absl::IsUnavailable(status) || (IsMemoryShortage(status.message()) && FitsTheBudget(file));
  if (settings_.task || may_pass) return findings.Fail(kUnusableTaskFile, status);
  findings.Warning(kUnusableTaskFile, status.message(), "The model takes only its graph's tensors");
}

void TaskFolder::BlameSettings(const absl::Status& status) {
  if (status.ok()) return;
  at_fault_ = true;
  FileFindings(kTaskSettingsFile, report_.findings).Fail("config-malformed", status);
}

void TaskFolder::Warn(std::string_view file, std::string_view code, std::string_view message,
                      std::string_view advice) {
  FileFindings(file, report_.findings).Warning(code, message, advice);
}

void TaskFolder::Summarize(TaskKind kind, std::string_view why_none) {
  TaskSummary& summary = report_.task;
  if (ok() && kind != TaskKind::kNone) {
    summary.name = TaskName(kind);
    for (const std::string& name : used_) summary.files.push_back(Printable(name));
  } else if (lacking_.empty()) {
    summary.missing = at_fault_ ? "a file cannot be used, as the findings say" : why_none;
  } else {
    summary.missing =
        Printable(absl::StrCat("the folder lacks ", absl::StrJoin(lacking_, " and ")));
    if (settings_.task) {
      BlameSettings(Invalid("\"task\" is %s, but %s", TaskName(*settings_.task), summary.missing));
    }
  }
}

absl::Status CheckFloatOutput(const ValueSpec& output, int least_rank, int most_rank) {
  const int64_t rank = output.has_rank ? std::ssize(output.shape) : most_rank;
  if (output.kind == ValueKind::kTensor && IsFloat(output.dtype) && ElementSize(output.dtype) > 1 &&
      rank >= least_rank && rank <= most_rank) {
    return absl::OkStatus();
  }
  return Invalid("the task needs floats with %d axes, but the output %s is %s", most_rank,
                 Quoted(output.name), output.TypeString());
}

int64_t LastDimension(const ValueSpec& value) {
  return value.has_rank && !value.shape.empty() ? value.shape.back() : kUnknown;
}

}  // namespace onnxd
