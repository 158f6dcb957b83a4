#include "server/config/task_settings.h"

#include <algorithm>
#include <array>
#include <span>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_reader.h"

namespace onnxd {
namespace {

using Names = std::span<const std::string_view>;

constexpr auto kTaskNames = std::to_array<std::string_view>(
    {"none", "embedding", "rerank", "text-classification", "token-classification",
     "image-classification", "object-detection", "generation", "transcription"});
constexpr auto kPoolingNames = std::to_array<std::string_view>(
    {"cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"});
constexpr auto kSignatureNames = std::to_array<std::string_view>({"graph", "task"});
constexpr auto kPrecisionNames = std::to_array<std::string_view>({"float32", "bf16"});

template <typename T, typename Field>
absl::Status Read(const JsonValue& value, Field& field) {
  if (value.As<T>() == nullptr) {
    return Invalid("expected %s, but got %s", JsonValue{T{}}.KindName(), value.KindName());
  }
  field = *value.As<T>();
  return absl::OkStatus();
}

// `Choice` is an enumeration whose values are the positions in `names`.
template <typename Choice, typename Field>
absl::Status ReadChoice(const JsonValue& value, Names names, Field& field) {
  std::string name;
  RETURN_IF_ERROR(Read<std::string>(value, name));
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    return Invalid("expected one of %s, but got %s", absl::StrJoin(names, ", "), Quoted(name));
  }
  field = static_cast<Choice>(found - names.begin());
  return absl::OkStatus();
}

absl::Status ReadColumns(const JsonValue& value, std::vector<std::string>& columns) {
  JsonValue::Array names;
  RETURN_IF_ERROR(Read<JsonValue::Array>(value, names));
  for (const JsonValue& name : names) {
    RETURN_IF_ERROR(Read<std::string>(name, columns.emplace_back()));
  }
  std::vector<std::string_view> sorted(columns.begin(), columns.end());
  std::ranges::sort(sorted);
  const auto twice = std::ranges::adjacent_find(sorted);
  return twice == sorted.end() ? absl::OkStatus() : Invalid("it has %s twice", Quoted(*twice));
}

absl::Status ReadSetting(std::string_view key, const JsonValue& value, TaskSettings& settings) {
  if (key == "task") return ReadChoice<TaskKind>(value, kTaskNames, settings.task);
  if (key == "file") return Read<std::string>(value, settings.file);
  if (key == "normalize") return Read<bool>(value, settings.normalize);
  if (key == "truncate") return Read<bool>(value, settings.truncate);
  if (key == "prompt") return Read<std::string>(value, settings.prompt);
  if (key == "token_ids") return Read<bool>(value, settings.token_ids);
  if (key == "columns") return ReadColumns(value, settings.columns);
  if (key == "signature") return ReadChoice<bool>(value, kSignatureNames, settings.task_signature);
  if (key == "precision") return ReadChoice<Precision>(value, kPrecisionNames, settings.precision);
  if (key == "pooling") {
    ASSIGN_OR_RETURN(settings.pooling, ParsePooling(value));
    return absl::OkStatus();
  }
  if (key == "max_tokens") {
    RETURN_IF_ERROR(Read<int64_t>(value, settings.max_tokens));
    return settings.max_tokens > 0 ? absl::OkStatus() : Invalid("expected 1 or more");
  }
  return Invalid(
      "there is no such setting, only task, file, pooling, normalize, max_tokens, truncate, "
      "prompt, token_ids, columns, signature and precision");
}

}  // namespace

std::string_view TaskName(TaskKind kind) { return kTaskNames[static_cast<int>(kind)]; }

std::string_view PoolingName(Pooling pooling) { return kPoolingNames[static_cast<int>(pooling)]; }

absl::StatusOr<std::vector<Pooling>> ParsePooling(const JsonValue& value) {
  const auto* list = value.As<JsonValue::Array>();
  const std::span<const JsonValue> names = list != nullptr ? *list : std::span(&value, 1);
  if (names.empty() || names.size() > kPoolingNames.size()) {
    return Invalid("expected 1 to %d pooling modes, but got %d", kPoolingNames.size(),
                   names.size());
  }
  std::vector<Pooling> modes;
  for (const JsonValue& name : names) {
    RETURN_IF_ERROR(ReadChoice<Pooling>(name, kPoolingNames, modes.emplace_back()));
  }
  return modes;
}

absl::StatusOr<TaskSettings> ParseTaskSettings(const JsonValue& root) {
  constexpr size_t kMaxFaults = 20;
  const auto* members = root.As<JsonValue::Object>();
  if (members == nullptr) return Invalid("expected an object, but got %s", root.KindName());
  TaskSettings settings;
  std::vector<std::string> faults;
  for (const auto& [key, value] : *members) {
    if (value.As<std::nullptr_t>() != nullptr) continue;
    const absl::Status status = At(Quoted(key), ReadSetting(key, value, settings));
    if (!status.ok() && faults.size() < kMaxFaults) faults.emplace_back(status.message());
  }
  if (!faults.empty()) return Invalid("%s", absl::StrJoin(faults, "; "));
  return settings;
}

}  // namespace onnxd
