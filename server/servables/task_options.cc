#include "server/servables/task_options.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_reader.h"
#include "server/servables/generation_parameters.h"

namespace onnxd {
namespace {

using Key = std::string_view;

template <auto field>
absl::Status SetFlag(Key key, const Parameter& value, TaskOptions& options) {
  if (!std::holds_alternative<bool>(value)) return WrongParameter(key, "true or false", value);
  options.*field = std::get<bool>(value);
  return absl::OkStatus();
}

template <auto field>
absl::Status SetCount(Key key, const Parameter& value, TaskOptions& options) {
  ASSIGN_OR_RETURN(options.*field, AsCount(key, value, 1));
  return absl::OkStatus();
}

// `Choice` is a type whose values are the positions in `names`.
template <typename Choice, auto field, const auto& names>
absl::Status SetChoice(Key key, const Parameter& value, TaskOptions& options) {
  const auto* text = std::get_if<std::string_view>(&value);
  const auto found = std::ranges::find_if(names, [&](std::string_view name) {
    return text != nullptr && absl::EqualsIgnoreCase(name, *text);
  });
  if (found == names.end()) {
    return WrongParameter(key, absl::StrCat("one of ", absl::StrJoin(names, ", ")), value);
  }
  options.*field = static_cast<Choice>(found - names.begin());
  return absl::OkStatus();
}

absl::Status SetPromptName(Key key, const Parameter& value, TaskOptions& options) {
  const auto* name = std::get_if<std::string_view>(&value);
  if (name == nullptr) return WrongParameter(key, "a string", value);
  options.prompt_name = *name;
  return absl::OkStatus();
}

absl::Status SetRawScores(Key key, const Parameter& value, TaskOptions& options) {
  if (!std::holds_alternative<bool>(value)) return WrongParameter(key, "true or false", value);
  if (std::get<bool>(value)) options.score_function = ScoreFunction::kNone;
  return absl::OkStatus();
}

absl::Status SetThreshold(Key key, const Parameter& value, TaskOptions& options) {
  double number = -1;
  if (const auto* fraction = std::get_if<double>(&value)) number = *fraction;
  if (const auto* whole = std::get_if<int64_t>(&value)) number = static_cast<double>(*whole);
  options.threshold = number;
  return number >= 0 && number <= 1 ? absl::OkStatus()
                                    : WrongParameter(key, "a number from 0 to 1", value);
}

absl::Status SetIgnoredLabels(const JsonValue::Array& labels, TaskOptions& options) {
  constexpr size_t kMaxLabels = 1000;
  options.ignore_labels.emplace();
  for (const JsonValue& label : labels) {
    if (label.As<std::string>() == nullptr || labels.size() > kMaxLabels) {
      return Invalid("parameter \"ignore_labels\": expected up to %d strings", kMaxLabels);
    }
    options.ignore_labels->push_back(*label.As<std::string>());
  }
  return absl::OkStatus();
}

// A gRPC parameter cannot be a list, so there it is JSON in a string.
absl::Status SetIgnoredLabelsText(Key key, const Parameter& value, TaskOptions& options) {
  constexpr size_t kMaxBytes = 64 << 10;
  const auto* text = std::get_if<std::string_view>(&value);
  if (text != nullptr && text->starts_with('[') && text->size() <= kMaxBytes) {
    const absl::StatusOr<JsonTree> list = ParseJsonFile(std::string(*text));
    if (list.ok()) return SetIgnoredLabels(*list->root.As<JsonValue::Array>(), options);
  }
  return WrongParameter(key, R"(a list such as ["O"])", value);
}

constexpr auto kDirections = std::to_array<std::string_view>({"right", "left"});
constexpr auto kFunctions = std::to_array<std::string_view>({"softmax", "sigmoid", "none"});
constexpr auto kStrategies =
    std::to_array<std::string_view>({"none", "simple", "first", "max", "average"});

struct Option {
  Key key;
  absl::Status (*set)(Key, const Parameter&, TaskOptions&);
};

constexpr auto kOptions = std::to_array<Option>({
    {"truncate", SetFlag<&TaskOptions::truncate>},
    {"truncation_direction", SetChoice<bool, &TaskOptions::truncate_left, kDirections>},
    {"add_special_tokens", SetFlag<&TaskOptions::add_special_tokens>},
    {"normalize", SetFlag<&TaskOptions::normalize>},
    {"dimensions", SetCount<&TaskOptions::dimensions>},
    {"prompt_name", SetPromptName},
    {"raw_scores", SetRawScores},
    {"function_to_apply", SetChoice<ScoreFunction, &TaskOptions::score_function, kFunctions>},
    {"max_tokens_per_doc", SetCount<&TaskOptions::max_tokens_per_doc>},
    {"aggregation_strategy", SetChoice<Aggregation, &TaskOptions::aggregation, kStrategies>},
    {"ignore_labels", SetIgnoredLabelsText},
    {"threshold", SetThreshold},
});

// Other tasks ignore an error in an option of generation, so it must not hide one that they heed.
void KeepError(const absl::Status& status, TaskOptions& options) {
  if (!status.ok() && IsGenerationError(options.malformed)) options.malformed = absl::OkStatus();
  options.malformed.Update(status);
}

bool SetForGeneration(Key key, const auto& value, TaskOptions& options) {
  if (!IsGenerationParameter(key)) return false;
  options.malformed.Update(SetGenerationParameter(key, value, options.generation));
  return true;
}

}  // namespace

bool TaskOptions::Set(std::string_view key, const Parameter& value) {
  const auto* const option = std::ranges::find(kOptions, key, &Option::key);
  if (option == kOptions.end()) return SetForGeneration(key, value, *this);
  KeepError(option->set(key, value, *this), *this);
  return true;
}

bool TaskOptions::Set(std::string_view key, const JsonValue& value) {
  if (std::ranges::count(kOptions, key, &Option::key) == 0)
    return SetForGeneration(key, value, *this);
  if (const auto* list = value.As<JsonValue::Array>(); list != nullptr && key == "ignore_labels") {
    KeepError(SetIgnoredLabels(*list, *this), *this);
    return true;
  }
  std::visit(
      [&]<typename T>(const T& content) {
        if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
          Set(key, Parameter(content));
        } else if constexpr (!std::is_null_pointer_v<T>) {
          KeepError(Invalid("parameter %s: expected a single value, but got %s", Quoted(key),
                            value.KindName()),
                    *this);
        }
      },
      value.content);
  return true;
}

}  // namespace onnxd
