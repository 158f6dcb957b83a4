// What a request may choose about a task. docs/tasks.md lists the options.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/generation_options.h"
#include "server/servables/parameter.h"

namespace onnxd {

struct JsonValue;

enum class ScoreFunction : uint8_t { kSoftmax, kSigmoid, kNone };

// How a token classifier joins tokens into entities, as in transformers' pipeline.
enum class Aggregation : uint8_t { kNone, kSimple, kFirst, kMax, kAverage };

// For `truncate` and `normalize` the request decides, then onnxd.json, and then the route.
struct TaskOptions {
  std::optional<bool> truncate;
  bool truncate_by_default = false;
  bool truncate_left = false;
  // For the output "tokens".
  bool add_special_tokens = true;

  std::optional<bool> normalize;
  bool normalize_by_default = false;
  // If above 0, embeddings are cut to this length.
  int64_t dimensions = 0;
  std::optional<std::string> prompt_name;

  std::optional<ScoreFunction> score_function;
  // If above 0, the documents to rerank are cut to this many tokens.
  int64_t max_tokens_per_doc = 0;

  Aggregation aggregation = Aggregation::kSimple;
  // nullopt stands for the one label "O".
  std::optional<std::vector<std::string>> ignore_labels;
  double threshold = 0.5;

  GenerationOptions generation;

  // Each text holds token ids, as int32 in the machine's byte order.
  bool texts_are_ids = false;
  bool base64_files = false;

  // The first wrong value that Set was given. Only a task refuses the request for it, since a
  // request for the graph may use these names for anything.
  absl::Status malformed;

  // Returns false if there is no option of that name.
  bool Set(std::string_view key, const Parameter& value);
  bool Set(std::string_view key, const JsonValue& value);

  bool operator==(const TaskOptions&) const = default;
};

}  // namespace onnxd
