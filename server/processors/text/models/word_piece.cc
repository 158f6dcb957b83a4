// WordPiece takes the longest token that fits, again and again. WordLevel takes only whole words.
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "engine/base/status.h"
#include "server/processors/text/base/components.h"
#include "server/processors/text/base/unicode.h"
#include "server/processors/text/models/subword_model.h"

namespace onnxd::tokenizing {
namespace {

class WordPiece : public SubwordModel {
 public:
  WordPiece(Vocabulary vocabulary, int32_t unknown_id, std::string_view prefix, size_t max_chars)
      : SubwordModel(std::move(vocabulary), unknown_id),
        continuation_(trie().Walk(Trie::kRoot, prefix)),
        max_chars_(max_chars) {}

  void Tokenize(std::string_view word, WorkBudget& budget, SubwordSink sink) const override {
    const bool too_long = word.size() > max_chars_ && CountChars(word) > max_chars_;
    if ((too_long || !Cover(word, budget, sink)) && RequireUnknown(budget)) {
      sink(unknown_id(), 0, word.size());
    }
  }

 private:
  struct Piece {
    int32_t id;
    uint32_t size;
  };

  // Gives `sink` nothing unless tokens cover the whole word.
  bool Cover(std::string_view word, WorkBudget& budget, SubwordSink sink) const {
    Reservation memory;
    if (!budget.Hold(3 * word.size() * sizeof(Piece), memory)) return false;
    absl::InlinedVector<Piece, 32> pieces;
    for (size_t at = 0; at < word.size(); at += pieces.back().size) {
      Piece longest = {kNoId, 0};
      const size_t steps = trie().ForEachPrefix(
          at == 0 ? Trie::kRoot : continuation_, word.substr(at),
          [&](size_t size, int32_t id) { longest = {id, static_cast<uint32_t>(size)}; });
      if (!budget.Spend(steps) || longest.id == kNoId) return false;
      pieces.push_back(longest);
    }
    size_t at = 0;
    for (const Piece& piece : pieces) {
      sink(piece.id, at, at + piece.size);
      at += piece.size;
    }
    return true;
  }

  // The node after "##".
  Trie::Node continuation_;
  size_t max_chars_;
};

class WordLevel : public SubwordModel {
 public:
  WordLevel(Vocabulary vocabulary, int32_t unknown_id)
      : SubwordModel(std::move(vocabulary), unknown_id) {}

  void Tokenize(std::string_view word, WorkBudget& budget, SubwordSink sink) const override {
    const int32_t id = trie().Find(word);
    if (id != kNoId || RequireUnknown(budget)) {
      sink(id != kNoId ? id : unknown_id(), 0, word.size());
    }
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<SubwordModel>> ReadWordPiece(const JsonValue& model) {
  ASSIGN_OR_RETURN(const std::string unknown, GetString(model, "unk_token", "[UNK]"));
  ASSIGN_OR_RETURN(const std::string prefix, GetString(model, "continuing_subword_prefix", "##"));
  ASSIGN_OR_RETURN(const size_t max_chars, GetCount(model, "max_input_chars_per_word", 100));
  ASSIGN_OR_RETURN(Vocabulary vocabulary, Vocabulary::Read(model));
  const int32_t unknown_id = vocabulary.trie().Find(unknown);
  return std::make_unique<WordPiece>(std::move(vocabulary), unknown_id, prefix, max_chars);
}

absl::StatusOr<std::unique_ptr<SubwordModel>> ReadWordLevel(const JsonValue& model) {
  ASSIGN_OR_RETURN(const std::string unknown, GetString(model, "unk_token", "<unk>"));
  ASSIGN_OR_RETURN(Vocabulary vocabulary, Vocabulary::Read(model));
  const int32_t unknown_id = vocabulary.trie().Find(unknown);
  return std::make_unique<WordLevel>(std::move(vocabulary), unknown_id);
}

}  // namespace onnxd::tokenizing
