#include "server/processors/text/base/components.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/unicode.h"

namespace onnxd::tokenizing {
namespace {

// Of one kind, Sequences included. Each is a pass over the text.
constexpr int kMaxComponents = 64;

absl::StatusOr<std::string_view> TypeOf(const JsonValue& component, const ComponentKind& kind) {
  if (component.Find("type") == nullptr) {
    if (component.Find(kind.list_key) != nullptr) return "Sequence";
    for (const auto& [member, type] : kind.old_forms) {
      if (component.Find(member) != nullptr) return type;
    }
  }
  ASSIGN_OR_RETURN(const std::string* type, component.Required<std::string>("type"));
  return *type;
}

void Visit(const JsonValue& component, const ComponentKind& kind, Problems& problems,
           ComponentReader read, int& count) {
  const absl::StatusOr<std::string_view> type = TypeOf(component, kind);
  if (!type.ok()) return problems.Add(absl::StrCat("the ", kind.key), type.status());
  const std::string place = absl::StrCat("the ", kind.key, " ", Quoted(*type));
  if (*type != "Sequence" || kind.list_key.empty()) {
    return problems.Add(place, read(*type, component));
  }
  const auto parts = component.Required<JsonValue::Array>(kind.list_key);
  if (!parts.ok()) return problems.Add(place, parts.status());
  for (const JsonValue& part : **parts) {
    if (++count == kMaxComponents + 1) {
      problems.Add(place, Invalid("it has more than %d parts", kMaxComponents));
    }
    if (count > kMaxComponents) return;
    Visit(part, kind, problems, read, count);
  }
}

}  // namespace

void Problems::Add(std::string_view place, const absl::Status& status) {
  if (absl::IsUnimplemented(status)) {
    lacking_.push_back(
        absl::StrCat(place, status.message().empty() ? "" : " with ", status.message()));
  } else if (!status.ok()) {
    errors_.push_back(At(place, status));
  }
}

absl::Status Problems::status() const {
  std::vector<std::string> messages;
  if (!lacking_.empty()) messages.push_back("onnxd lacks " + absl::StrJoin(lacking_, ", "));
  for (const absl::Status& error : errors_) messages.emplace_back(error.message());
  if (messages.empty()) return absl::OkStatus();
  return {lacking_.empty() ? errors_[0].code() : absl::StatusCode::kUnimplemented,
          absl::StrJoin(messages, "; ")};
}

void ReadComponents(const JsonValue& file, const ComponentKind& kind, Problems& problems,
                    ComponentReader read) {
  int count = 0;
  if (const JsonValue* root = file.Find(kind.key)) Visit(*root, kind, problems, read, count);
}

absl::StatusOr<int32_t> ReadId(const JsonValue& value) {
  const int64_t* id = value.As<int64_t>();
  if (id != nullptr && *id >= 0 && *id <= INT32_MAX) return static_cast<int32_t>(*id);
  return Invalid("an id is %s; expected an integer from 0 to %d",
                 id == nullptr ? std::string(value.KindName()) : absl::StrCat(*id), INT32_MAX);
}

absl::StatusOr<std::string> GetString(const JsonValue& component, std::string_view key,
                                      std::string_view fallback) {
  ASSIGN_OR_RETURN(const std::string* text, component.Optional<std::string>(key));
  return text == nullptr ? std::string(fallback) : *text;
}

absl::StatusOr<std::string> RequiredCharacter(const JsonValue& component, std::string_view key) {
  ASSIGN_OR_RETURN(const std::string* text, component.Required<std::string>(key));
  if (CountChars(*text) == 1) return *text;
  return Invalid("%s is %s; expected one character", Quoted(key), Quoted(*text));
}

absl::StatusOr<size_t> GetCount(const JsonValue& component, std::string_view key,
                                int64_t fallback) {
  ASSIGN_OR_RETURN(const int64_t count, component.Get<int64_t>(key, fallback));
  if (count < 0) return Invalid("%s is %d; expected 0 or more", Quoted(key), count);
  return static_cast<size_t>(count);
}

absl::StatusOr<Metaspace> Metaspace::Read(const JsonValue& component) {
  ASSIGN_OR_RETURN(const std::string replacement, RequiredCharacter(component, "replacement"));
  ASSIGN_OR_RETURN(const bool old_prepend, component.Get("add_prefix_space", true));
  ASSIGN_OR_RETURN(const std::string scheme, GetString(component, "prepend_scheme", "always"));
  if (!old_prepend || scheme == "never") return Metaspace{replacement, Prepend::kNever};
  if (scheme == "always") return Metaspace{replacement, Prepend::kAlways};
  if (scheme == "first") return Metaspace{replacement, Prepend::kFirst};
  return Unsupported("the prepend_scheme %s", Quoted(scheme));
}

}  // namespace onnxd::tokenizing
