// The "added_tokens" of tokenizer.json, which are cut out of a text before the model sees it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/processors/text/base/aligned_text.h"
#include "server/processors/text/base/pattern.h"
#include "server/processors/text/models/vocabulary.h"
#include "server/processors/text/normalizers/normalizer.h"

namespace onnxd::tokenizing {

class AddedTokens {
 public:
  // Takes a token, with the spaces that it strips, or with kNoId the text between tokens.
  using Sink = absl::FunctionRef<void(AlignedView text, int32_t id)>;

  // As in `tokenizers`, the ids in the file are ignored: a token has the model's id for it, or else
  // the next after the model's.
  absl::Status Read(const JsonValue& file, const Vocabulary& model, const Normalizer& normalizer);

  // A token is looked for either in the caller's text or in the normalized one. No part is empty.
  void SplitOriginal(AlignedView text, WorkBudget& budget, Sink sink) const {
    Split(original_, text, budget, sink);
  }
  void SplitNormalized(AlignedView text, WorkBudget& budget, Sink sink) const {
    Split(normalized_, text, budget, sink);
  }

  // Empty if no added token has the id.
  std::string_view Text(int32_t id) const;
  // kNoId if no added token has the text.
  int32_t Find(std::string_view text) const;
  bool IsSpecial(int32_t id) const;
  // One more than the largest id.
  int64_t end_id() const { return end_id_; }

 private:
  struct Rules {
    bool special = false;
    bool single_word = false;
    bool strip_left = false;
    bool strip_right = false;
    bool normalized = false;
  };

  struct Group {
    absl::Status Build(std::vector<Trie::Key> keys);

    Vocabulary tokens;
    std::array<bool, 256> first_bytes = {};
  };

  static absl::StatusOr<Rules> ReadRules(const JsonValue& token);
  void Split(const Group& group, AlignedView in, WorkBudget& budget, Sink sink) const;
  bool TouchesWord(std::string_view text, size_t begin, size_t end, WorkBudget& budget) const;

  Reservation memory_;
  Group original_;
  Group normalized_;
  absl::flat_hash_map<int32_t, Rules> rules_;
  // Set if any token has `single_word`.
  std::optional<Pattern> word_character_;
  int64_t end_id_ = 0;
};

}  // namespace onnxd::tokenizing
