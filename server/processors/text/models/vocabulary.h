// Tokens and their ids, in both directions.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/common/json_reader.h"
#include "server/processors/text/models/trie.h"

namespace onnxd::tokenizing {

// Ids may have gaps of any size, which take no memory.
class Vocabulary {
 public:
  static absl::StatusOr<Vocabulary> Build(std::vector<Trie::Key> tokens);
  // From a model's "vocab", where that is an object of tokens and ids.
  static absl::StatusOr<Vocabulary> Read(const JsonValue& model);

  const Trie& trie() const { return trie_; }
  // Empty for an unknown id.
  std::string_view Text(int32_t id) const;
  // One more than the largest id.
  int64_t end_id() const { return entries_.empty() ? 0 : int64_t{entries_.back().id} + 1; }

  // The ids of <0x00> to <0xFF>, or kNoId for those that are missing.
  std::array<int32_t, 256> ByteTokens() const;

 private:
  struct Entry {
    int32_t id;
    // Where its text ends in `texts_`.
    uint32_t end;
  };

  Reservation memory_;
  Trie trie_;
  // Sorted by id.
  std::vector<Entry> entries_;
  std::string texts_;
};

}  // namespace onnxd::tokenizing
