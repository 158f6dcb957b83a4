#include "server/config/setting_changes.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_reader.h"
#include "server/common/json_writer.h"
#include "server/config/task_settings.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

std::string JsonString(std::string_view text) { return JsonWriter().String(text).Take(); }

// Valid settings hold no objects and no fractions, so those become a value that no setting takes.
std::string ToJson(const JsonValue& value) {
  if (value.As<std::nullptr_t>() != nullptr) return "null";
  if (const auto* flag = value.As<bool>()) return *flag ? "true" : "false";
  if (const auto* number = value.As<int64_t>()) return absl::StrCat(*number);
  if (const auto* text = value.As<std::string>()) return JsonString(*text);
  if (const std::optional<double> number = value.Number())
    return JsonWriter().Double(*number).Take();
  const auto* items = value.As<JsonValue::Array>();
  if (items == nullptr) return "{}";
  JsonWriter json;
  json.BeginArray();
  for (const JsonValue& item : *items) json.Raw(ToJson(item));
  return json.EndArray().Take();
}

// Without the quotes that a shell would have removed.
std::string_view Unquoted(std::string_view text) {
  const bool quoted =
      text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

std::string_view Word(std::string_view text) { return Unquoted(absl::StripAsciiWhitespace(text)); }

// a,b,c, or a JSON array for names that hold commas.
absl::StatusOr<std::string> ListAsJson(std::string_view text) {
  if (text.starts_with('[') && text.ends_with(']')) {
    const absl::StatusOr<JsonTree> tree = ParseJsonFile(std::string(text));
    if (tree.ok()) return ToJson(tree->root);
    text = text.substr(1, text.size() - 2);
  } else if (text.find(text[0], 1) == text.size() - 1) {
    text = Unquoted(text);
  }
  JsonWriter json;
  json.BeginArray();
  for (const std::string_view item : absl::StrSplit(text, ',')) {
    if (Word(item).empty()) return Invalid("the list has an empty name");
    json.String(Word(item));
  }
  return json.EndArray().Take();
}

absl::StatusOr<std::string> ValueAsJson(std::string_view key, std::string_view typed) {
  // Only in a prompt do spaces count, and only a prompt may be empty.
  if (key == "prompt") return JsonString(Unquoted(typed));
  const std::string_view word = Word(typed);
  if (word.empty()) return Invalid("expected a value after \"=\"");
  if (word == "null") return "null";
  if (key == "columns" || key == "pooling") return ListAsJson(absl::StripAsciiWhitespace(typed));
  if (key == "normalize" || key == "truncate" || key == "token_ids") {
    bool flag = absl::EqualsIgnoreCase(word, "on");
    if (!flag && !absl::EqualsIgnoreCase(word, "off") && !absl::SimpleAtob(word, &flag)) {
      return Invalid("expected true or false");
    }
    return flag ? "true" : "false";
  }
  if (key != "max_tokens") return JsonString(word);
  int64_t number = 0;
  if (!absl::SimpleAtoi(word, &number)) return Invalid("expected a whole number");
  return absl::StrCat(number);
}

absl::StatusOr<std::string> CheckedText(const std::map<std::string, std::string>& values) {
  std::vector<std::string> lines;
  for (const auto& [key, value] : values) {
    if (value != "null") lines.push_back(absl::StrCat("\n  ", JsonString(key), ": ", value));
  }
  std::string text = absl::StrCat("{", absl::StrJoin(lines, ","), "\n}\n");
  ASSIGN_OR_RETURN(const JsonTree tree, ParseJsonFile(text));
  RETURN_IF_ERROR(ParseTaskSettings(tree.root).status());
  return text;
}

absl::Status Assign(std::string_view assignment, SettingChanges& changes) {
  const size_t equals = assignment.find('=');
  if (equals == std::string_view::npos) return Invalid("expected KEY=VALUE");
  const std::string_view key = Word(assignment.substr(0, equals));
  const std::string_view typed = assignment.substr(equals + 1);
  // The writer would escape such bytes, and the parser refuses them.
  std::string bare(assignment);
  std::erase_if(bare,
                [](char byte) { return absl::ascii_iscntrl(byte) || byte == '"' || byte == '\\'; });
  if (!ParseJsonFile(absl::StrCat("[\"", bare, "\"]")).ok()) return Invalid("it is not UTF-8");
  if (key == "file") {
    ASSIGN_OR_RETURN(changes.file, CleanRelativePath(Word(typed)));
  } else {
    ASSIGN_OR_RETURN(changes.values[std::string(key)], ValueAsJson(key, typed));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SettingChanges> ParseSettingChanges(std::span<const std::string> assignments) {
  SettingChanges changes;
  for (const std::string& assignment : assignments) {
    RETURN_IF_ERROR(At("--set " + Quoted(assignment), Assign(assignment, changes)));
  }
  RETURN_IF_ERROR(At("--set", CheckedText(changes.values).status()));
  return changes;
}

absl::StatusOr<std::string> ApplySettingChanges(std::string settings,
                                                const SettingChanges& changes) {
  const absl::StatusOr<JsonTree> tree = ParseJsonFile(std::move(settings));
  RETURN_IF_ERROR(At(kTaskSettingsFile, tree.status()));
  const auto* members = tree->root.As<JsonValue::Object>();
  if (members == nullptr) return At(kTaskSettingsFile, ParseTaskSettings(tree->root).status());
  std::map<std::string, std::string> values;
  for (const auto& [key, value] : *members) values[key] = ToJson(value);
  for (const auto& [key, value] : changes.values) values[key] = value;
  values["file"] = changes.file.empty() ? "null" : JsonString(changes.file);
  absl::StatusOr<std::string> text = CheckedText(values);
  RETURN_IF_ERROR(At(kTaskSettingsFile, text.status()));
  return text;
}

}  // namespace onnxd
