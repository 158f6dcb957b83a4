// Writes the tokenizer.json that transformers would make of vocab.txt, and loads that.
#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/unicode.h"
#include "server/processors/text/tokenizer.h"

namespace onnxd {
namespace {

using Array = JsonValue::Array;
using Object = JsonValue::Object;

template <typename T>
void Set(Object& object, std::string_view key, T value) {
  JsonValue::Member& member = object.emplace_back();
  member.key = key;
  member.value.content.emplace<T>(std::move(value));
}

Object Component(std::string type) {
  Object component;
  Set(component, "type", std::move(type));
  return component;
}

// Each line is a token, and its index is the id.
absl::StatusOr<Object> ReadLines(std::string_view file, Reservation& memory) {
  absl::ConsumePrefix(&file, "\xEF\xBB\xBF");
  file = absl::StripTrailingAsciiWhitespace(file);
  if (const size_t valid = tokenizing::ValidUtf8Prefix(file); valid < file.size()) {
    return Invalid("line %d of the vocabulary is not UTF-8",
                   1 + std::ranges::count(file.substr(0, valid), '\n'));
  }
  const size_t count = 1 + std::ranges::count(file, '\n');
  ASSIGN_OR_RETURN(memory, Reservation::Make(count * sizeof(JsonValue::Member) + file.size()));
  Object tokens;
  tokens.reserve(count);
  for (const std::string_view line : absl::StrSplit(file, '\n')) {
    Set(tokens, absl::StripTrailingAsciiWhitespace(line), static_cast<int64_t>(tokens.size()));
  }
  return tokens;
}

// The configuration gives a special token as a string, or as an added token's object.
absl::StatusOr<JsonValue> SpecialToken(const JsonValue* member, const std::string& fallback) {
  Object token;
  if (member != nullptr && member->As<Object>() != nullptr) {
    RETURN_IF_ERROR(member->Required<std::string>("content").status());
    return *member;
  }
  if (member != nullptr && member->As<std::string>() == nullptr) {
    return Invalid("it is %s; expected a string", member->KindName());
  }
  Set(token, "content", member == nullptr ? fallback : *member->As<std::string>());
  Set(token, "special", true);
  return JsonValue{std::move(token)};
}

absl::StatusOr<Object> ReadNormalizer(const JsonValue& config) {
  ASSIGN_OR_RETURN(const bool lowercase, config.Get("do_lower_case", true));
  ASSIGN_OR_RETURN(const bool strip_accents, config.Get("strip_accents", lowercase));
  ASSIGN_OR_RETURN(const bool chinese, config.Get("tokenize_chinese_chars", true));
  Object normalizer = Component("BertNormalizer");
  Set(normalizer, "lowercase", lowercase);
  Set(normalizer, "strip_accents", strip_accents);
  Set(normalizer, "handle_chinese_chars", chinese);
  return normalizer;
}

// Appends the tokens that were added in training, in the order of their ids.
absl::Status AppendAddedTokens(const JsonValue& config, Array& added) {
  ASSIGN_OR_RETURN(const Object* by_id, config.Optional<Object>("added_tokens_decoder"));
  if (by_id == nullptr) return absl::OkStatus();
  std::vector<std::pair<int64_t, const JsonValue*>> tokens;
  for (const auto& [key, token] : *by_id) {
    int64_t id = 0;
    if (!absl::SimpleAtoi(key, &id)) {
      return Invalid("\"added_tokens_decoder\" has the key %s; expected an id", Quoted(key));
    }
    tokens.emplace_back(id, &token);
  }
  std::ranges::sort(tokens);
  for (const auto& [id, token] : tokens) added.push_back(*token);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tokenizer>> MakeBertTokenizer(std::string_view vocabulary,
                                                             const JsonValue& tokenizer_config) {
  Reservation memory;
  ASSIGN_OR_RETURN(Object tokens, ReadLines(vocabulary, memory));
  Object model = Component("WordPiece");
  Object post_processor = Component("BertProcessing");
  Array added;
  for (const std::string role : {"unk", "cls", "sep", "pad", "mask"}) {
    const std::string key = role + "_token";
    absl::StatusOr<JsonValue> token =
        SpecialToken(tokenizer_config.Find(key), "[" + absl::AsciiStrToUpper(role) + "]");
    if (!token.ok()) return At(Quoted(key), token.status());
    const JsonValue& content = *token->Find("content");
    const std::string& text = *content.As<std::string>();
    const auto entry =
        std::ranges::find(tokens.rbegin(), tokens.rend(), text, &JsonValue::Member::key);
    if (entry == tokens.rend()) {
      if (role == "pad" || role == "mask") continue;
      return Invalid("the vocabulary lacks the %s %s", key, Quoted(text));
    }
    if (role == "unk") Set(model, key, text);
    if (role == "cls" || role == "sep") Set(post_processor, role, Array{content, entry->value});
    added.push_back(*std::move(token));
  }
  RETURN_IF_ERROR(AppendAddedTokens(tokenizer_config, added));
  ASSIGN_OR_RETURN(Object normalizer, ReadNormalizer(tokenizer_config));
  Set(model, "vocab", std::move(tokens));

  Object file;
  Set(file, "added_tokens", std::move(added));
  Set(file, "normalizer", std::move(normalizer));
  Set(file, "pre_tokenizer", Component("BertPreTokenizer"));
  Set(file, "model", std::move(model));
  Set(file, "post_processor", std::move(post_processor));
  Set(file, "decoder", Component("WordPiece"));
  return MakeTokenizer(JsonValue{std::move(file)});
}

}  // namespace onnxd
