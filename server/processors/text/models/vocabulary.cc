#include "server/processors/text/models/vocabulary.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/components.h"

namespace onnxd::tokenizing {

absl::StatusOr<Vocabulary> Vocabulary::Build(std::vector<Trie::Key> tokens) {
  size_t bytes = 0;
  for (const Trie::Key& token : tokens) bytes += token.text.size();
  if (bytes >= INT32_MAX) return Invalid("the vocabulary is too large");
  Vocabulary vocabulary;
  ASSIGN_OR_RETURN(vocabulary.memory_, Reservation::Make(bytes + tokens.size() * sizeof(Entry)));
  if (!std::ranges::is_sorted(tokens, {}, &Trie::Key::id)) {
    std::ranges::stable_sort(tokens, {}, &Trie::Key::id);
  }
  vocabulary.entries_.reserve(tokens.size());
  vocabulary.texts_.reserve(bytes);
  for (const Trie::Key& token : tokens) {
    vocabulary.texts_ += token.text;
    vocabulary.entries_.push_back({token.id, static_cast<uint32_t>(vocabulary.texts_.size())});
  }
  // The trie reads these faster than strings that are scattered over the heap.
  const char* text = vocabulary.texts_.data();
  for (Trie::Key& token : tokens) {
    token.text = {text, token.text.size()};
    text += token.text.size();
  }
  ASSIGN_OR_RETURN(vocabulary.trie_, Trie::Build(std::move(tokens)));
  return vocabulary;
}

absl::StatusOr<Vocabulary> Vocabulary::Read(const JsonValue& model) {
  ASSIGN_OR_RETURN(const auto* members, model.Required<JsonValue::Object>("vocab"));
  ASSIGN_OR_RETURN(const Reservation scratch,
                   Reservation::Make(std::ssize(*members) * sizeof(Trie::Key)));
  std::vector<Trie::Key> tokens;
  tokens.reserve(members->size());
  for (const auto& [text, value] : *members) {
    const absl::StatusOr<int32_t> id = ReadId(value);
    if (!id.ok()) return At("the token " + Quoted(text), id.status());
    tokens.push_back({text, *id});
  }
  return Build(std::move(tokens));
}

std::string_view Vocabulary::Text(int32_t id) const {
  auto index = static_cast<size_t>(id);
  if (index >= entries_.size() || entries_[index].id != id) {
    index = std::ranges::lower_bound(entries_, id, {}, &Entry::id) - entries_.begin();
    if (index == entries_.size() || entries_[index].id != id) return {};
  }
  const uint32_t begin = index == 0 ? 0 : entries_[index - 1].end;
  return std::string_view(texts_).substr(begin, entries_[index].end - begin);
}

std::array<int32_t, 256> Vocabulary::ByteTokens() const {
  std::array<int32_t, 256> ids = {};
  for (int byte = 0; byte < 256; ++byte) ids[byte] = trie_.Find(absl::StrFormat("<0x%02X>", byte));
  return ids;
}

}  // namespace onnxd::tokenizing
