// An immutable map from byte strings to ids, which can be searched one byte at a time.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"

namespace onnxd::tokenizing {

inline constexpr int32_t kNoId = -1;

// Nodes are in breadth-first order, so each one's children are adjacent. A node takes 9 bytes.
class Trie {
 public:
  using Node = uint32_t;
  static constexpr Node kRoot = 0;
  static constexpr Node kNoNode = UINT32_MAX;

  struct Key {
    std::string_view text;
    int32_t id;
  };

  // Of equal keys, the last counts.
  static absl::StatusOr<Trie> Build(std::vector<Key> keys);

  Node Child(Node node, char label) const {
    const Node first = nodes_[node].first_child;
    const uint32_t count = nodes_[node + 1].first_child - first;
    const char* labels = labels_.data() + first;
    if (count <= 2) {
      return count > 0 && labels[0] == label   ? first
             : count > 1 && labels[1] == label ? first + 1
                                               : kNoNode;
    }
    const auto* found = static_cast<const char*>(std::memchr(labels, label, count));
    return found == nullptr ? kNoNode : first + static_cast<Node>(found - labels);
  }

  // This and id() also take kNoNode.
  Node Walk(Node node, std::string_view text) const {
    for (size_t i = 0; i < text.size() && node != kNoNode; ++i) node = Child(node, text[i]);
    return node;
  }
  int32_t id(Node node) const { return node == kNoNode ? kNoId : nodes_[node].id; }
  int32_t Find(std::string_view text) const { return id(Walk(kRoot, text)); }

  // Calls `found(length, id)` for each prefix of `text` that leads from `node` to a key, shortest
  // first, but not for the empty one. Returns the number of bytes that it read.
  template <typename Found>
  size_t ForEachPrefix(Node node, std::string_view text, Found found) const {
    size_t length = 0;
    while (length < text.size() && node != kNoNode) {
      node = Child(node, text[length++]);
      if (id(node) != kNoId) found(length, id(node));
    }
    return length;
  }

  size_t num_keys() const { return num_keys_; }
  size_t num_nodes() const { return labels_.size(); }

 private:
  struct Entry {
    Node first_child;
    int32_t id;
  };

  Reservation memory_;
  // With one more at the end, which closes the last node's children.
  std::vector<Entry> nodes_ = {{1, kNoId}, {1, kNoId}};
  // The byte that leads to each node.
  std::vector<char> labels_ = {0};
  size_t num_keys_ = 0;
};

}  // namespace onnxd::tokenizing
