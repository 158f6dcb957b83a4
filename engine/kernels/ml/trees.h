// Decision trees, walked without branches.
//
// Features become unsigned keys that sort as the numbers do, with a missing value (NaN) as key 0.
// Every kind of test, with either treatment of missing values, is then one range check. Leaves
// point at themselves, so eight traversals can run interleaved and hide one another's
// latency. The eight stay in scalar registers: a step is five loads, which gathers would not make
// cheaper.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <type_traits>

namespace onnxd::simd {

inline constexpr int kTreeLanes = 8;

template <typename T>
using TreeKey = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <typename T>
TreeKey<T> ToTreeKey(T value) {
  using Key = TreeKey<T>;
  constexpr int kTop = sizeof(Key) * 8 - 1;
  const auto bits = std::bit_cast<Key>(value + T{0});  // The sum makes -0 into 0.
  const Key flip = (Key{0} - (bits >> kTop)) | Key{1} << kTop;
  return (bits ^ flip) & (Key{0} - Key{value == value});  // NOLINT(misc-redundant-expression)
}

// A walk goes on to next[key - low <= span], in wrapping arithmetic. In a leaf, both entries of
// `next` are the leaf itself, and `low` and `span` give the start and the number of its votes or,
// where the tables have no votes, the bits of its one weight and that weight's target.
template <typename T>
struct TreeNode {
  TreeKey<T> low;
  TreeKey<T> span;
  // The feature's column in the keys, times kTreeLanes.
  uint32_t column;
  uint32_t next[2];
};

struct TreeRoot {
  uint32_t node;
  // The maximum number of steps to a leaf.
  uint32_t height;
};

template <typename T>
struct TreeVote {
  T weight;
  uint32_t target;
};

enum class VoteRule : uint8_t { kSum, kMin, kMax };

template <typename T>
struct TreeTables {
  const TreeNode<T>* nodes;
  std::span<const TreeRoot> roots;
  // Null if each leaf holds its own vote, as in boosted trees. The rule is then kSum.
  const TreeVote<T>* votes;
  int64_t columns;
  int64_t targets;
  VoteRule rule;
};

// Merges every tree's votes into `scores`, [rows, targets], in the order of the trees. For kMin and
// kMax a NaN score means "no vote yet". `keys` is [rows / kTreeLanes, columns, kTreeLanes], rounded
// up; there is at least one column. T is float or double.
template <typename T>
void WalkTrees(const TreeTables<T>& trees, const TreeKey<T>* keys, int64_t rows, T* scores);

}  // namespace onnxd::simd
