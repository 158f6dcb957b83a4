// Byte-pair encoding: a word starts as characters, and the pair of lowest rank is merged until none
// is left. A heap keeps that at N log N for a word of any length.
#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/text/base/components.h"
#include "server/processors/text/base/unicode.h"
#include "server/processors/text/models/subword_model.h"

namespace onnxd::tokenizing {
namespace {

constexpr size_t kMaxAffixBytes = 64;

struct BpeSettings {
  // Goes before each character of a word but the first, and after the last.
  std::string prefix;
  std::string suffix;
  // Without it, unknown characters are dropped.
  bool names_unknown = false;
  bool fuse_unknown = false;
  bool byte_fallback = false;
  bool ignore_merges = false;
};

class Bpe : public SubwordModel {
 public:
  Bpe(Vocabulary vocabulary, int32_t unknown_id, BpeSettings settings)
      : SubwordModel(std::move(vocabulary), unknown_id),
        settings_(std::move(settings)),
        continuation_(trie().Walk(Trie::kRoot, settings_.prefix)),
        byte_tokens_(this->vocabulary().ByteTokens()) {}

  absl::Status ReadMerges(const JsonValue::Array& merges) {
    // A hash table may be less than half full.
    ASSIGN_OR_RETURN(memory_, Reservation::Make(merges.size() * 40 + trie().num_nodes() / 8));
    merges_.reserve(merges.size());
    for (size_t rank = 0; rank < merges.size(); ++rank) {
      const absl::Status status = ReadMerge(merges[rank], static_cast<uint32_t>(rank));
      if (!status.ok()) return At(absl::StrCat("merge ", rank + 1), status);
    }
    return absl::OkStatus();
  }

  // Most words are one token. This finds the tokens whose own text merges into them, so that such a
  // word costs one search of the trie.
  void FindWholeWords(const JsonValue::Object& tokens) {
    constexpr size_t kLongest = 32;
    whole_words_.assign(trie().num_nodes(), settings_.ignore_merges);
    if (settings_.ignore_merges) return;
    const RunControl control;
    for (const JsonValue::Member& token : tokens) {
      const std::string_view word = token.key;
      if (word.empty() || word.size() > kLongest) continue;
      const Trie::Node node = trie().Walk(Trie::kRoot, word);
      WorkBudget budget(word.size(), control);
      int count = 0;
      bool whole = false;
      Merge(word, budget, [&](int32_t id, size_t, size_t end) {
        whole = ++count == 1 && id == trie().id(node) && end == word.size();
      });
      whole_words_[node] = whole && budget.ok();
    }
  }

  void Tokenize(std::string_view word, WorkBudget& budget, SubwordSink sink) const override {
    const Trie::Node node = trie().Walk(Trie::kRoot, word);
    if (trie().id(node) != kNoId && whole_words_[node]) {
      sink(trie().id(node), 0, word.size());
    } else {
      Merge(word, budget, sink);
    }
  }

 private:
  struct Rule {
    uint32_t rank;
    int32_t id;
  };

  // A node of a doubly linked list. One that was merged into its left neighbour has size 0.
  struct Symbol {
    int32_t id;
    uint32_t size;
    int32_t previous;
    int32_t next;
  };
  using Symbols = absl::InlinedVector<Symbol, 48>;

  struct Candidate {
    // The rank, and below it the position, so that the leftmost of equal pairs comes first.
    uint64_t order;
    int32_t id;
  };

  static uint64_t Pair(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

  absl::Status ReadMerge(const JsonValue& merge, uint32_t rank) {
    std::string_view left;
    std::string_view right;
    const auto* line = merge.As<std::string>();
    const auto* pair = merge.As<JsonValue::Array>();
    if (line != nullptr && line->starts_with("#version")) return absl::OkStatus();
    if (line != nullptr && std::ranges::count(*line, ' ') == 1) {
      left = std::string_view(*line).substr(0, line->find(' '));
      right = std::string_view(*line).substr(left.size() + 1);
    } else if (pair != nullptr && pair->size() == 2 && (*pair)[0].As<std::string>() != nullptr &&
               (*pair)[1].As<std::string>() != nullptr) {
      left = *(*pair)[0].As<std::string>();
      right = *(*pair)[1].As<std::string>();
    } else {
      return Invalid("expected two tokens, as a pair or with a space between them");
    }
    const std::string_view tail = right.substr(std::min(settings_.prefix.size(), right.size()));
    const Trie::Node left_node = trie().Walk(Trie::kRoot, left);
    const int32_t left_id = trie().id(left_node);
    const int32_t right_id = trie().Find(right);
    const int32_t id = trie().id(trie().Walk(left_node, tail));
    if (left_id == kNoId || right_id == kNoId || id == kNoId) {
      return Invalid("%s is not in the vocabulary", left_id == kNoId ? Quoted(left)
                                                    : right_id == kNoId
                                                        ? Quoted(right)
                                                        : Quoted(absl::StrCat(left, tail)));
    }
    merges_[Pair(left_id, right_id)] = {rank, id};
    return absl::OkStatus();
  }

  static void Append(Symbols& symbols, int32_t id, size_t size) {
    const auto index = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, static_cast<uint32_t>(size), index - 1, index + 1});
  }

  // Appends a token for each byte, or nothing if one of them is missing.
  bool AppendBytes(std::string_view bytes, Symbols& symbols) const {
    const auto id = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
    if (std::ranges::any_of(bytes, [&](char byte) { return id(byte) == kNoId; })) return false;
    for (const char byte : bytes) Append(symbols, id(byte), 1);
    return true;
  }

  void Spell(std::string_view word, WorkBudget& budget, Symbols& symbols) const {
    // The size of an unknown token that is not yet written. As in `tokenizers`, bytes that fall
    // back go before it.
    size_t unknown = 0;
    const auto write_unknown = [&] {
      if (unknown > 0) Append(symbols, unknown_id(), std::exchange(unknown, 0));
    };
    for (size_t at = 0; at < word.size();) {
      const bool first = at == 0;
      const std::string_view c = word.substr(at, CharSize(word[at]));
      at += c.size();
      const std::string_view suffix = at == word.size() ? settings_.suffix : std::string_view();
      const int32_t id =
          trie().id(trie().Walk(trie().Walk(first ? Trie::kRoot : continuation_, c), suffix));
      if (id != kNoId) {
        write_unknown();
        Append(symbols, id, c.size());
        continue;
      }
      const std::string_view prefix = first ? std::string_view() : settings_.prefix;
      if (settings_.byte_fallback && AppendBytes(absl::StrCat(prefix, c, suffix), symbols))
        continue;
      if (!settings_.names_unknown) continue;
      if (!RequireUnknown(budget)) return;
      if (!settings_.fuse_unknown) write_unknown();
      unknown += c.size();
    }
    write_unknown();
  }

  void ApplyMerges(Symbols& symbols, WorkBudget& budget) const {
    const auto count = static_cast<int32_t>(symbols.size());
    const auto rule_at = [&](int32_t left) -> const Rule* {
      if (left < 0 || symbols[left].size == 0 || symbols[left].next == count) return nullptr;
      const auto rule = merges_.find(Pair(symbols[left].id, symbols[symbols[left].next].id));
      return rule == merges_.end() ? nullptr : &rule->second;
    };
    // A merge takes one candidate out and puts at most two in.
    absl::InlinedVector<Candidate, 96> heap;
    heap.reserve(2 * symbols.size());
    const auto offer = [&](int32_t left) {
      const Rule* rule = rule_at(left);
      if (rule == nullptr) return;
      heap.push_back({Pair(rule->rank, left), rule->id});
      std::ranges::push_heap(heap, std::greater(), &Candidate::order);
    };
    for (int32_t left = 0; left < count; ++left) offer(left);
    while (!heap.empty() && budget.Spend(4)) {
      std::ranges::pop_heap(heap, std::greater(), &Candidate::order);
      const Candidate best = heap.back();
      heap.pop_back();
      const auto left = static_cast<int32_t>(best.order & UINT32_MAX);
      // Either side may have been merged since the pair was offered.
      const Rule* rule = rule_at(left);
      if (rule == nullptr || rule->id != best.id) continue;
      Symbol& merged = symbols[left];
      Symbol& right = symbols[merged.next];
      merged = {best.id, merged.size + right.size, merged.previous, right.next};
      right.size = 0;
      if (merged.next < count) symbols[merged.next].previous = left;
      offer(merged.previous);
      offer(left);
    }
  }

  void Merge(std::string_view word, WorkBudget& budget, SubwordSink sink) const {
    size_t most = word.size();
    if (settings_.byte_fallback) most += most * settings_.prefix.size() + settings_.suffix.size();
    Reservation memory;
    if (!budget.AllowsText(most) || !budget.Spend(most) ||
        !budget.Hold(most * (sizeof(Symbol) + 2 * sizeof(Candidate)), memory)) {
      return;
    }
    Symbols symbols;
    symbols.reserve(most);
    Spell(word, budget, symbols);
    ApplyMerges(symbols, budget);
    // As in `tokenizers`, offsets add up the sizes, so they lag after a character that was dropped.
    // Affixes that fall back to bytes make them run ahead.
    size_t at = 0;
    for (const Symbol& symbol : symbols) {
      if (symbol.size == 0) continue;
      sink(symbol.id, std::min(at, word.size() - 1), std::min(at + symbol.size, word.size()));
      at += symbol.size;
    }
  }

  BpeSettings settings_;
  // The node after the prefix.
  Trie::Node continuation_;
  std::array<int32_t, 256> byte_tokens_;
  Reservation memory_;
  absl::flat_hash_map<uint64_t, Rule> merges_;
  // By trie node.
  std::vector<bool> whole_words_;
};

absl::StatusOr<std::string> ReadAffix(const JsonValue& model, std::string_view key) {
  ASSIGN_OR_RETURN(std::string affix, GetString(model, key, ""));
  if (affix.size() <= kMaxAffixBytes) return affix;
  return Invalid("%s is longer than %d bytes", Quoted(key), kMaxAffixBytes);
}

}  // namespace

absl::StatusOr<std::unique_ptr<SubwordModel>> ReadBpe(const JsonValue& model) {
  ASSIGN_OR_RETURN(const double dropout, model.GetNumber("dropout", 0));
  if (dropout != 0) return Unsupported("dropout, which makes the tokens random");
  BpeSettings settings;
  ASSIGN_OR_RETURN(settings.prefix, ReadAffix(model, "continuing_subword_prefix"));
  ASSIGN_OR_RETURN(settings.suffix, ReadAffix(model, "end_of_word_suffix"));
  ASSIGN_OR_RETURN(settings.fuse_unknown, model.Get("fuse_unk", false));
  ASSIGN_OR_RETURN(settings.byte_fallback, model.Get("byte_fallback", false));
  ASSIGN_OR_RETURN(settings.ignore_merges, model.Get("ignore_merges", false));
  ASSIGN_OR_RETURN(const std::string* unknown, model.Optional<std::string>("unk_token"));
  settings.names_unknown = unknown != nullptr;
  ASSIGN_OR_RETURN(const auto* merges, model.Required<JsonValue::Array>("merges"));
  ASSIGN_OR_RETURN(const auto* tokens, model.Required<JsonValue::Object>("vocab"));
  ASSIGN_OR_RETURN(Vocabulary vocabulary, Vocabulary::Read(model));
  const int32_t unknown_id = unknown == nullptr ? kNoId : vocabulary.trie().Find(*unknown);
  auto bpe = std::make_unique<Bpe>(std::move(vocabulary), unknown_id, std::move(settings));
  RETURN_IF_ERROR(bpe->ReadMerges(*merges));
  bpe->FindWholeWords(*tokens);
  return bpe;
}

}  // namespace onnxd::tokenizing
