// onnxd.json, which overrides what a model's folder implies about its task.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/precision.h"

namespace onnxd {

struct JsonValue;

inline constexpr std::string_view kTaskSettingsFile = "onnxd.json";

enum class TaskKind : uint8_t {
  kNone,
  kEmbedding,
  kRerank,
  kTextClassification,
  kTokenClassification,
  kImageClassification,
  kObjectDetection,
  kGeneration,
  kTranscription,
};

// "embedding", "text-classification".
std::string_view TaskName(TaskKind kind);

// How token vectors become one vector, in the order in which sentence-transformers joins several.
enum class Pooling : uint8_t { kCls, kMax, kMean, kMeanSqrtLength, kWeightedMean, kLastToken };

// "cls", "mean": the names of sentence-transformers' pooling_mode.
std::string_view PoolingName(Pooling pooling);
// One name or a list of them.
absl::StatusOr<std::vector<Pooling>> ParsePooling(const JsonValue& value);

// An empty or nullopt field leaves the choice to the folder's other files.
struct TaskSettings {
  std::optional<TaskKind> task;
  // The graph's path in the folder.
  std::string file;
  std::vector<Pooling> pooling;
  std::optional<bool> normalize;
  std::optional<int64_t> max_tokens;
  // Whether a text that is too long is cut or refused, where the request does not say.
  std::optional<bool> truncate;
  // A prefix for every text, where the request names no prompt.
  std::optional<std::string> prompt;
  // Whether clients may send token ids in place of text.
  bool token_ids = false;
  // The names of the columns of a graph's one [N,F] input.
  std::vector<std::string> columns;
  // Whether ModelMetadata and ModelConfig show the task's tensors in place of the graph's.
  bool task_signature = false;
  // Overrides the server's --precision.
  std::optional<Precision> precision;
};

// An unknown key or a wrong value is an error, which lists every such fault.
absl::StatusOr<TaskSettings> ParseTaskSettings(const JsonValue& root);

}  // namespace onnxd
