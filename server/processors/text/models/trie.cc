#include "server/processors/text/models/trie.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"

namespace onnxd::tokenizing {

absl::StatusOr<Trie> Trie::Build(std::vector<Key> keys) {
  // The keys that pass through a node, as a range in sorted order.
  using Range = std::pair<uint32_t, uint32_t>;
  ASSIGN_OR_RETURN(const Reservation scratch,
                   Reservation::Make(std::ssize(keys) * 2 * (sizeof(Key) + 2 * sizeof(Range))));
  std::ranges::stable_sort(keys, {}, &Key::text);
  size_t count = 1;
  std::string_view previous;
  for (const Key& key : keys) {
    count += key.text.end() - std::ranges::mismatch(key.text, previous).in1;
    previous = key.text;
  }
  if (std::max(count, keys.size()) >= INT32_MAX) return Invalid("the vocabulary is too large");

  Trie trie;
  ASSIGN_OR_RETURN(trie.memory_, Reservation::Make((count + 1) * (sizeof(Entry) + 1)));
  trie.nodes_.clear();
  trie.nodes_.reserve(count + 1);
  trie.labels_.reserve(count);
  std::vector<Range> level = {Range(0, keys.size())};
  std::vector<Range> next_level;
  for (size_t depth = 0; !level.empty(); ++depth) {
    for (auto [at, end] : level) {
      Entry node = {static_cast<Node>(trie.labels_.size()), kNoId};
      while (at < end && keys[at].text.size() == depth) node.id = keys[at++].id;
      if (node.id != kNoId) ++trie.num_keys_;
      trie.nodes_.push_back(node);
      while (at < end) {
        const uint32_t first = at;
        const char label = keys[at].text[depth];
        while (at < end && keys[at].text[depth] == label) ++at;
        trie.labels_.push_back(label);
        next_level.emplace_back(first, at);
      }
    }
    level.swap(next_level);
    next_level.clear();
  }
  trie.nodes_.push_back({static_cast<Node>(count), kNoId});
  return trie;
}

}  // namespace onnxd::tokenizing
