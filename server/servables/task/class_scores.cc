#include "server/servables/task/class_scores.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/task/image_input.h"

namespace onnxd {
namespace {

constexpr int64_t kMaxClasses = 1 << 20;

// Labels are usually strings, but a config that was written from a table may have numbers.
absl::StatusOr<std::string> LabelText(const JsonValue& label) {
  if (const auto* text = label.As<std::string>()) return *text;
  if (const auto* number = label.As<int64_t>()) return absl::StrCat(*number);
  return Invalid("expected each label to be a string, but one is %s", label.KindName());
}

absl::StatusOr<std::vector<std::string>> ListedLabels(const JsonValue& config) {
  std::vector<std::string> labels;
  ASSIGN_OR_RETURN(const auto* names, config.Optional<JsonValue::Array>("label_names"));
  if (names != nullptr) {
    for (const JsonValue& name : *names) {
      ASSIGN_OR_RETURN(labels.emplace_back(), LabelText(name));
    }
    return labels;
  }
  ASSIGN_OR_RETURN(const auto* by_id, config.Optional<JsonValue::Object>("id2label"));
  if (by_id == nullptr) return labels;
  labels.resize(by_id->size());
  std::vector<bool> seen(labels.size());
  for (const auto& [key, label] : *by_id) {
    size_t id = 0;
    if (!absl::SimpleAtoi(key, &id) || id >= labels.size() || seen[id]) {
      return Invalid("expected the keys of \"id2label\" to run from 0 to %d, but one is %s",
                     labels.size() - 1, Quoted(key));
    }
    seen[id] = true;
    ASSIGN_OR_RETURN(labels[id], LabelText(label));
  }
  return labels;
}

}  // namespace

const ValueSpec* LogitsOutput(const TaskFolder& folder) {
  if (const ValueSpec* logits = folder.Output("logits")) return logits;
  return folder.graph().outputs.empty() ? nullptr : folder.graph().outputs.data();
}

absl::StatusOr<std::vector<std::string>> ReadClassLabels(const JsonValue& config, int64_t classes) {
  ASSIGN_OR_RETURN(std::vector<std::string> labels, ListedLabels(config));
  if (!labels.empty()) {
    if (!SurelyDiffer(classes, std::ssize(labels))) return labels;
    return Invalid("it has %s, but the graph has %d classes", Counted(std::ssize(labels), "label"),
                   classes);
  }
  const bool is_timm = TimmConfig(config) != nullptr;
  if (!IsKnown(classes)) {
    // transformers leaves out the labels when they are its default two.
    ASSIGN_OR_RETURN(classes, config.Get<int64_t>(is_timm ? "num_classes" : "num_labels", 2));
  }
  ASSIGN_OR_RETURN(const int64_t stated, config.Get("num_classes", classes));
  if (is_timm && stated != classes) {
    return Invalid("\"num_classes\" is %d, but the graph has %d classes", stated, classes);
  }
  if (classes < 1 || classes > kMaxClasses) {
    return Invalid("expected 1 to %d classes, but the model has %d", kMaxClasses, classes);
  }
  for (int64_t i = 0; i < classes; ++i) labels.push_back(absl::StrCat(is_timm ? "" : "LABEL_", i));
  return labels;
}

void AddLogits(TaskFolder& folder, int rank, int unnamed_classes, Task& task) {
  const ValueSpec* logits = LogitsOutput(folder);
  const absl::Status fits = logits == nullptr ? Invalid("the graph has no output")
                                              : CheckFloatOutput(*logits, rank, rank);
  if (!fits.ok()) return folder.BlameGraph(fits);
  task.graph_outputs = {logits->name};
  int64_t classes = LastDimension(*logits);
  if (IsKnown(classes)) classes = std::max<int64_t>(classes - unnamed_classes, 0);
  folder.Read(kModelConfigFile, [&](const JsonValue& config) -> absl::Status {
    ASSIGN_OR_RETURN(task.info.labels, ReadClassLabels(config, classes));
    return absl::OkStatus();
  });
}

absl::Status CheckRows(const Tensor& output, int64_t least_rows, int64_t columns) {
  if (output.rank() == 3 && output.dim(0) == 1 && output.dim(1) >= least_rows &&
      output.dim(2) == columns) {
    return absl::OkStatus();
  }
  return Invalid("expected the graph to give [1,%d or more,%d], but it gave %s", least_rows,
                 columns, output.TypeString());
}

void ApplyScoreFunction(ScoreFunction function, std::span<float> values) {
  if (function == ScoreFunction::kSigmoid) {
    for (float& value : values) value = 1 / (1 + std::exp(-value));
  } else if (function == ScoreFunction::kSoftmax) {
    const float highest = values[BestClass(values)];
    double sum = 0;
    for (float& value : values) sum += value = std::exp(value - highest);
    for (float& value : values) value = static_cast<float>(value / sum);
  }
}

int64_t BestClass(std::span<const float> scores) {
  return std::ranges::max_element(scores) - scores.begin();
}

}  // namespace onnxd
