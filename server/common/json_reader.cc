#include "server/common/json_reader.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_set.h"
#include "server/common/json_document.h"

namespace onnxd {
namespace {

// The most JSON values outside tensor data, since each takes far more memory than its text.
constexpr int64_t kMaxValues = 200'000;
constexpr int64_t kValuesPerReservation = 4096;
// A value's place in a vector, which may be half empty, and has a second copy while it grows.
constexpr int64_t kBytesPerValue = 3 * sizeof(JsonValue);

class TreeReader {
 public:
  // With `memory`, the tree may have any size that the budget allows. Without it, this reads a V2
  // request.
  TreeReader(JsonDocument& document, std::vector<Reservation>* memory)
      : document_(document), memory_(memory) {}

  absl::Status Read(simdjson::ondemand::value value, int depth, JsonValue& out) {
    if (depth > kMaxJsonDepth) return JsonTooDeep();
    RETURN_IF_ERROR(CountValue());
    const std::string_view token = value.raw_json_token();
    if (token.starts_with('{')) return ReadObject(value, depth, out);
    if (token.starts_with('[')) {
      auto& items = out.content.emplace<JsonValue::Array>();
      for (auto item : value.get_array()) {
        RETURN_IF_ERROR(document_.Check(item.error()));
        RETURN_IF_ERROR(Read(item.value_unsafe(), depth + 1, items.emplace_back()));
      }
      return absl::OkStatus();
    }
    JsonScalar scalar;
    RETURN_IF_ERROR(document_.ReadScalar(value, token, scalar));
    // JSON has one kind of number, and some writers give every one a decimal point.
    if (int64_t whole = 0; StoreInteger(scalar, whole)) scalar = whole;
    std::visit(
        [&]<typename T>(T content) {
          out.content.emplace<std::conditional_t<std::is_class_v<T>, std::string, T>>(content);
        },
        scalar);
    return absl::OkStatus();
  }

 private:
  absl::Status CountValue() {
    ++values_;
    if (memory_ == nullptr) {
      if (values_ <= kMaxValues) return absl::OkStatus();
      return Invalid("the JSON has more than %d values outside \"data\"", kMaxValues);
    }
    if (values_ % kValuesPerReservation != 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(memory_->emplace_back(),
                     Reservation::Make(kValuesPerReservation * kBytesPerValue));
    return absl::OkStatus();
  }

  absl::Status ReadObject(simdjson::ondemand::value value, int depth, JsonValue& out) {
    // Three levels of nesting: the request, its list of inputs, and one input.
    constexpr int kDepthOfInput = 3;
    auto& members = out.content.emplace<JsonValue::Object>();
    absl::flat_hash_set<std::string_view> keys;
    for (auto field : value.get_object()) {
      std::string_view key;
      simdjson::ondemand::value content;
      RETURN_IF_ERROR(document_.Check(field.unescaped_key().get(key)));
      RETURN_IF_ERROR(document_.Check(field.value().get(content)));
      if (!keys.insert(key).second) return Invalid("the JSON has the key %s twice", Quoted(key));
      JsonValue& member = members.emplace_back(std::string(key)).value;
      const std::string_view token = content.raw_json_token();
      if (memory_ != nullptr || key != "data" || depth != kDepthOfInput ||
          token.starts_with("null")) {
        RETURN_IF_ERROR(Read(content, depth + 1, member));
        continue;
      }
      auto& data = member.content.emplace<JsonValue::Data>();
      RETURN_IF_ERROR(document_.Check(content.raw_json().get(data.text)));
    }
    return absl::OkStatus();
  }

  JsonDocument& document_;
  std::vector<Reservation>* memory_;
  int64_t values_ = 0;
};

absl::Status WrongStart(std::string_view text, std::string_view expected) {
  const bool wide = text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF");
  return Invalid("malformed JSON: expected %s, but %s", expected,
                 text.empty() ? "it is empty"
                 : wide       ? "it is UTF-16; use UTF-8"
                              : absl::StrCat("it starts with ", Quoted(text.substr(0, 16))));
}

absl::StatusOr<JsonValue> ReadTree(std::string_view text, std::vector<Reservation>* memory) {
  JsonDocument document;
  RETURN_IF_ERROR(document.Open(text));
  simdjson::ondemand::value root;
  RETURN_IF_ERROR(document.Check(document.root().get_value().get(root)));
  JsonValue tree;
  RETURN_IF_ERROR(TreeReader(document, memory).Read(root, 1, tree));
  RETURN_IF_ERROR(document.CheckEnd());
  return tree;
}

}  // namespace

const JsonValue* JsonValue::Find(std::string_view key) const {
  const auto* members = As<Object>();
  if (members == nullptr) return nullptr;
  const auto member = std::ranges::find(*members, key, &Member::key);
  return member == members->end() || member->value.As<std::nullptr_t>() ? nullptr : &member->value;
}

std::string_view JsonValue::KindName() const {
  constexpr std::array kNames = {"null",           "a boolean",  "an integer",
                                 "a huge integer", "a fraction", "a string",
                                 "an array",       "an object",  "data"};
  return kNames[content.index()];
}

absl::Status JsonValue::Unexpected(std::string_view key, const JsonValue& like) const {
  if (As<Object>() == nullptr) return Invalid("expected an object, but got %s", KindName());
  const JsonValue* member = Find(key);
  return Invalid("%s is %s; expected %s", Quoted(key),
                 member == nullptr ? "missing" : member->KindName(), like.KindName());
}

std::optional<double> JsonValue::Number() const {
  if (const auto* value = As<double>()) return *value;
  if (const auto* value = As<int64_t>()) return static_cast<double>(*value);
  if (const auto* value = As<uint64_t>()) return static_cast<double>(*value);
  return std::nullopt;
}

absl::StatusOr<double> JsonValue::GetNumber(std::string_view key, double fallback) const {
  const JsonValue* member = Find(key);
  if (member == nullptr) return fallback;
  if (const std::optional<double> number = member->Number()) return *number;
  return Invalid("%s is %s; expected a number", Quoted(key), member->KindName());
}

absl::StatusOr<JsonValue> ParseJsonObject(std::string_view text) {
  text = TrimmedJson(text);
  if (!text.starts_with('{')) return WrongStart(text, "an object");
  return ReadTree(text, nullptr);
}

absl::StatusOr<JsonValue> ParseOptionalJsonObject(std::string_view text) {
  return TrimmedJson(text).empty() ? JsonValue{JsonValue::Object()} : ParseJsonObject(text);
}

absl::StatusOr<JsonTree> ParseJson(std::string_view text) {
  text = TrimmedJson(text);
  if (!text.starts_with('{') && !text.starts_with('[')) {
    return WrongStart(text, "an object or an array");
  }
  JsonTree tree;
  // For the characters of its strings.
  ASSIGN_OR_RETURN(tree.memory.emplace_back(), Reservation::Make(std::ssize(text)));
  ASSIGN_OR_RETURN(tree.root, ReadTree(text, &tree.memory));
  return tree;
}

absl::StatusOr<JsonTree> ParseJsonFile(std::string content) {
  const size_t size = content.size();
  content.append(kJsonPadding, ' ');
  return ParseJson({content.data(), size});
}

}  // namespace onnxd
