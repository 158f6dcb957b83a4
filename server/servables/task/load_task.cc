#include "server/servables/task/load_task.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "server/servables/task/class_scores.h"
#include "server/servables/task/heads.h"
#include "server/servables/task/image_input.h"
#include "server/servables/task/sentence_modules.h"
#include "server/servables/task/text_input.h"

namespace onnxd {
namespace {

using enum TaskKind;

struct Architecture {
  std::string_view suffix;
  TaskKind kind;
};
constexpr auto kArchitectures = std::to_array<Architecture>({
    {"ForSequenceClassification", kTextClassification},
    {"ForTokenClassification", kTokenClassification},
    {"ForImageClassification", kImageClassification},
    {"ForImageClassificationWithTeacher", kImageClassification},
    {"ForObjectDetection", kObjectDetection},
});

absl::StatusOr<TaskKind> KindInConfig(const JsonValue& config, const TaskFolder& folder) {
  ASSIGN_OR_RETURN(const auto names, config.Get<JsonValue::Array>("architectures", {}));
  for (const Architecture& architecture : kArchitectures) {
    const bool is_listed = std::ranges::any_of(names, [&](const JsonValue& name) {
      const auto* text = name.As<std::string>();
      return text != nullptr && text->ends_with(architecture.suffix);
    });
    if (!is_listed) continue;
    const ValueSpec* logits = LogitsOutput(folder);
    if (architecture.kind != kTextClassification || logits == nullptr) return architecture.kind;
    // A fault in the labels is reported with the head.
    const auto labels = ReadClassLabels(config, LastDimension(*logits));
    return labels.ok() && labels->size() == 1 ? kRerank : kTextClassification;
  }
  // A timm model with no classes gives features.
  ASSIGN_OR_RETURN(const double classes, config.GetNumber("num_classes", 1));
  return TimmConfig(config) != nullptr && classes > 0 ? kImageClassification : kNone;
}

bool IsDecoder(const ModelSummary& graph) {
  return std::ranges::any_of(graph.inputs, [](const ValueSpec& input) {
    return input.name.starts_with("past") && input.shape.size() > 2;
  });
}

// With no task, `why_none` or the folder says why.
TaskKind FindKind(TaskFolder& folder, bool takes_text, std::string& why_none) {
  if (takes_text && HasPoolingModule(folder)) return kEmbedding;
  if (IsDecoder(folder.graph())) {
    // With a tokenizer it would have been loaded as a generator.
    folder.Lacks("tokenizer.json");
    return kNone;
  }
  TaskKind kind = kNone;
  folder.Read(kModelConfigFile, [&](const JsonValue& config) -> absl::Status {
    ASSIGN_OR_RETURN(kind, KindInConfig(config, folder));
    return absl::OkStatus();
  });
  if (kind != kNone || !folder.ok()) return kind;
  if (takes_text && folder.Output("sentence_embedding") != nullptr) return kEmbedding;
  if (takes_text && folder.Output("last_hidden_state") != nullptr) {
    if (!folder.Has("modules.json") || !folder.settings().pooling.empty()) return kEmbedding;
    why_none = "modules.json has no Pooling module, and onnxd.json sets no \"pooling\"";
    return kNone;
  }
  if (folder.Has(kModelConfigFile)) {
    why_none = "config.json names no architecture, or no classes, that onnxd has a task for";
  } else {
    folder.Lacks(kModelConfigFile);
    if (takes_text) RequireTokenizer(folder);
  }
  return kNone;
}

void Build(TaskFolder& folder, Task& task) {
  const TaskKind kind = task.info.kind;
  TextModel text;
  if (TakesImages(kind)) {
    AddImageInput(folder, task);
  } else {
    text = ReadTextModel(folder, kind);
    AddTextInput(folder, text, task);
  }
  switch (kind) {
    case kEmbedding:
      return AddEmbeddingHead(folder, task);
    case kTokenClassification:
      return AddEntityHead(folder, text, task);
    case kObjectDetection:
      return AddDetectionHead(folder, task);
    default:
      return AddClassifierHead(folder, task);
  }
}

}  // namespace

void WarnOfIdleSettings(TaskFolder& folder, TaskKind kind) {
  const TaskSettings& settings = folder.settings();
  const auto check = [&](std::string_view key, bool is_set, bool applies) {
    if (!is_set || applies) return;
    folder.Warn(kTaskSettingsFile, "config-ignored",
                absl::StrCat("\"", key, "\" has no effect, since the task is ", TaskName(kind)),
                "");
  };
  const bool takes_text = kind != kNone && !TakesImages(kind);
  check("pooling", !settings.pooling.empty(), kind == kEmbedding);
  check("normalize", settings.normalize.has_value(), kind == kEmbedding);
  check("prompt", settings.prompt.has_value(), kind == kEmbedding);
  check("token_ids", settings.token_ids, kind == kEmbedding);
  check("max_tokens", settings.max_tokens.has_value(), takes_text);
  check("truncate", settings.truncate.has_value(),
        takes_text && kind != kGeneration && kind != kTranscription);
  check("signature", settings.task_signature, kind != kNone);
}

std::optional<Task> LoadTask(const TaskFiles& files, std::string graph_name,
                             const TaskSettings& settings, const TaskLimits& limits,
                             Report& report) {
  TaskFolder folder(files, std::move(graph_name), settings, report);
  const bool takes_text = folder.Input("input_ids") != nullptr;
  Task task{.info = {.kind = settings.task.value_or(kNone), .limits = limits}};
  std::string why_none;
  if (!settings.task && (takes_text || PixelInput(report.summary) != nullptr)) {
    task.info.kind = FindKind(folder, takes_text, why_none);
  }
  if (task.info.kind != kNone) Build(folder, task);
  folder.Summarize(task.info.kind, why_none);
  const bool found = folder.ok() && task.info.kind != kNone;
  WarnOfIdleSettings(folder, found ? task.info.kind : kNone);
  return found ? std::optional(std::move(task)) : std::nullopt;
}

}  // namespace onnxd
