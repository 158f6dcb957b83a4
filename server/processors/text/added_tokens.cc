#include "server/processors/text/added_tokens.h"

#include <algorithm>
#include <deque>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"

namespace onnxd::tokenizing {
namespace {

// For the maps and lists that hold a token.
constexpr int64_t kKeptBytesPerToken = 24;
constexpr int64_t kScratchBytesPerToken = 256;

}  // namespace

absl::StatusOr<AddedTokens::Rules> AddedTokens::ReadRules(const JsonValue& token) {
  Rules rules;
  ASSIGN_OR_RETURN(rules.special, token.Get("special", false));
  ASSIGN_OR_RETURN(rules.single_word, token.Get("single_word", false));
  ASSIGN_OR_RETURN(rules.strip_left, token.Get("lstrip", false));
  ASSIGN_OR_RETURN(rules.strip_right, token.Get("rstrip", false));
  ASSIGN_OR_RETURN(rules.normalized, token.Get("normalized", !rules.special));
  return rules;
}

absl::Status AddedTokens::Group::Build(std::vector<Trie::Key> keys) {
  for (const Trie::Key& key : keys) first_bytes[static_cast<uint8_t>(key.text[0])] = true;
  ASSIGN_OR_RETURN(tokens, Vocabulary::Build(std::move(keys)));
  return absl::OkStatus();
}

absl::Status AddedTokens::Read(const JsonValue& file, const Vocabulary& model,
                               const Normalizer& normalizer) {
  ASSIGN_OR_RETURN(const auto* list, file.Optional<JsonValue::Array>("added_tokens"));
  if (list == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(memory_, Reservation::Make(std::ssize(*list) * kKeptBytesPerToken));
  ASSIGN_OR_RETURN(const Reservation scratch,
                   Reservation::Make(std::ssize(*list) * kScratchBytesPerToken));
  std::vector<Trie::Key> tokens;
  absl::flat_hash_map<std::string_view, int32_t> ids;
  auto next_id = static_cast<int32_t>(model.trie().num_keys());
  size_t bytes = 0;
  for (const JsonValue& token : *list) {
    ASSIGN_OR_RETURN(const std::string* content, token.Required<std::string>("content"));
    ASSIGN_OR_RETURN(const Rules rules, ReadRules(token));
    if (content->empty()) continue;
    const auto [entry, is_new] = ids.try_emplace(*content, model.trie().Find(*content));
    if (entry->second == kNoId) entry->second = next_id++;
    if (is_new) tokens.push_back({*content, entry->second});
    rules_[entry->second] = rules;
    end_id_ = std::max(end_id_, int64_t{entry->second} + 1);
    bytes += content->size();
    if (rules.single_word && !word_character_) {
      ASSIGN_OR_RETURN(word_character_, Pattern::BuiltIn(absl::StrCat("[", kWordCharacters, "]")));
    }
  }

  const RunControl control;
  WorkBudget budget(bytes, control);
  AlignedText content(budget);
  Normalizer::Buffers buffers(budget);
  std::deque<std::string> normalized_texts;
  size_t normalized_bytes = 0;
  std::vector<Trie::Key> original;
  std::vector<Trie::Key> normalized;
  for (const Trie::Key& token : tokens) {
    if (!rules_[token.id].normalized) {
      original.push_back(token);
      continue;
    }
    content.Assign(token.text);
    const std::string_view text = normalizer.Apply(content.view(), buffers).text;
    normalized_bytes += text.size();
    if (!budget.AllowsText(normalized_bytes) || !budget.Reserve(text.size())) break;
    if (!text.empty()) normalized.push_back({normalized_texts.emplace_back(text), token.id});
  }
  RETURN_IF_ERROR(budget.status());
  RETURN_IF_ERROR(original_.Build(std::move(original)));
  return normalized_.Build(std::move(normalized));
}

std::string_view AddedTokens::Text(int32_t id) const {
  if (!rules_.contains(id)) return {};
  const std::string_view text = original_.tokens.Text(id);
  return text.empty() ? normalized_.tokens.Text(id) : text;
}

int32_t AddedTokens::Find(std::string_view text) const {
  const int32_t id = original_.tokens.trie().Find(text);
  return id == kNoId ? normalized_.tokens.trie().Find(text) : id;
}

bool AddedTokens::IsSpecial(int32_t id) const {
  const auto found = rules_.find(id);
  return found != rules_.end() && found->second.special;
}

bool AddedTokens::TouchesWord(std::string_view text, size_t begin, size_t end,
                              WorkBudget& budget) const {
  bool touches = false;
  const auto check = [&](size_t at) {
    word_character_->ForEachMatch(text.substr(at, CharSize(text[at])), budget,
                                  [&](size_t, size_t) { touches = true; });
  };
  if (begin > 0) {
    PreviousChar(text, begin);
    check(begin);
  }
  if (end < text.size()) check(end);
  return touches;
}

void AddedTokens::Split(const Group& group, AlignedView in, WorkBudget& budget, Sink sink) const {
  const std::string_view text = in.text;
  const Trie& trie = group.tokens.trie();
  size_t written = 0;
  for (size_t at = trie.num_keys() == 0 ? text.size() : 0; at < text.size();) {
    size_t begin = at++;
    if (!group.first_bytes[static_cast<uint8_t>(text[begin])]) continue;
    int32_t id = kNoId;
    const size_t steps =
        trie.ForEachPrefix(Trie::kRoot, text.substr(begin), [&](size_t size, int32_t found) {
          at = begin + size;
          id = found;
        });
    if (!budget.Spend(steps)) return;
    if (id == kNoId) continue;
    const Rules& rules = rules_.at(id);
    if (rules.single_word && TouchesWord(text, begin, at, budget)) continue;
    if (rules.strip_left) {
      begin = begin <= written
                  ? written
                  : written + SkipBackward(text.substr(written), begin - written, IsWhitespace);
    }
    // As in `tokenizers`, the search goes on from the match, and so reads stripped spaces again.
    const size_t end = rules.strip_right ? SkipForward(text, at, IsWhitespace) : at;
    if (!budget.Spend(end - at)) return;
    if (written < begin) sink(in.Slice(written, begin), kNoId);
    if (begin < end) sink(in.Slice(begin, end), id);
    written = end;
  }
  if (written < text.size()) sink(in.Slice(written, text.size()), kNoId);
}

}  // namespace onnxd::tokenizing
