#include "engine/kernels/ml/trees.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace onnxd::simd {
namespace {

using Walks = std::array<uint32_t, kTreeLanes>;

// Trees up to this height, as most boosted ones are, are walked to their full height without
// checking for an early end.
constexpr uint32_t kFirstSteps = 8;
constexpr uint32_t kLaterSteps = 2;

// Advances every walk until it reaches a leaf. Walk i reads the row at `keys + i * kRowStep`.
template <int kRowStep, typename T>
[[gnu::always_inline]] inline void Descend(const TreeNode<T>* nodes, const TreeKey<T>* keys,
                                           uint32_t height, Walks& at) {
  for (uint32_t steps = kFirstSteps;; steps = kLaterSteps) {
    steps = std::min(steps, height);
    for (uint32_t step = 0; step < steps; ++step) {
#pragma GCC unroll 8
      for (size_t i = 0; i < kTreeLanes; ++i) {
        const TreeNode<T>& node = nodes[at[i]];
        at[i] = node.next[keys[node.column + i * kRowStep] - node.low <= node.span];
      }
    }
    height -= steps;
    if (height == 0) return;
    uint32_t moving = 0;
#pragma GCC unroll 8
    for (const uint32_t node : at) moving |= nodes[node].next[0] ^ node;
    if (moving == 0) return;
  }
}

enum class Voting : uint8_t { kOneInLeaf, kSums, kExtremes };

template <Voting kVoting, typename T>
[[gnu::always_inline]] inline void Vote(const TreeTables<T>& trees, uint32_t leaf, T* scores) {
  if constexpr (kVoting == Voting::kOneInLeaf) {
    scores[trees.nodes[leaf].span] += std::bit_cast<T>(trees.nodes[leaf].low);
    return;
  }
  const TreeVote<T>* vote = trees.votes + trees.nodes[leaf].low;
  for (const TreeVote<T>* end = vote + trees.nodes[leaf].span; vote != end; ++vote) {
    T& score = scores[vote->target];
    if constexpr (kVoting == Voting::kSums) {
      score += vote->weight;
    } else {
      score = trees.rule == VoteRule::kMin ? std::fmin(score, vote->weight)
                                           : std::fmax(score, vote->weight);
    }
  }
}

// Evaluates up to eight trees on one row.
template <Voting kVoting, typename T>
[[gnu::always_inline]] inline void WalkRow(const TreeTables<T>& trees, const TreeRoot* roots,
                                           int count, const TreeKey<T>* keys, T* scores) {
  Walks at;
  uint32_t height = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kTreeLanes; ++i) {
    const TreeRoot root = roots[std::min(i, count - 1)];
    at[i] = root.node;
    height = std::max(height, root.height);
  }
  Descend<0>(trees.nodes, keys, height, at);
#pragma GCC unroll 8
  for (int i = 0; i < kTreeLanes; ++i) {
    if (i < count) Vote<kVoting>(trees, at[i], scores);
  }
}

template <Voting kVoting, typename T>
void Walk(const TreeTables<T> trees, const TreeKey<T>* keys, int64_t rows, T* scores) {
  // Whole groups of rows go down one tree after another, so that the tree stays in the cache.
  const int64_t grouped = rows - rows % kTreeLanes;
  for (const TreeRoot root : trees.roots.first(grouped > 0 ? trees.roots.size() : 0)) {
    for (int64_t row = 0; row < grouped; row += kTreeLanes) {
      Walks at;
      at.fill(root.node);
      Descend<1>(trees.nodes, keys + row * trees.columns, root.height, at);
#pragma GCC unroll 8
      for (int i = 0; i < kTreeLanes; ++i) {
        Vote<kVoting>(trees, at[i], scores + (row + i) * trees.targets);
      }
    }
  }
  // Each remaining row goes down eight trees at a time.
  for (int64_t row = grouped; row < rows; ++row) {
    const TreeKey<T>* row_keys = keys + grouped * trees.columns + (row - grouped);
    T* row_scores = scores + row * trees.targets;
    const TreeRoot* roots = trees.roots.data();
    int64_t left = std::ssize(trees.roots);
    for (; left >= kTreeLanes; left -= kTreeLanes, roots += kTreeLanes) {
      WalkRow<kVoting>(trees, roots, kTreeLanes, row_keys, row_scores);
    }
    if (left > 0) WalkRow<kVoting>(trees, roots, static_cast<int>(left), row_keys, row_scores);
  }
}

}  // namespace

template <typename T>
void WalkTrees(const TreeTables<T>& trees, const TreeKey<T>* keys, int64_t rows, T* scores) {
  if (trees.votes == nullptr) {
    Walk<Voting::kOneInLeaf>(trees, keys, rows, scores);
  } else if (trees.rule == VoteRule::kSum) {
    Walk<Voting::kSums>(trees, keys, rows, scores);
  } else {
    Walk<Voting::kExtremes>(trees, keys, rows, scores);
  }
}

template void WalkTrees(const TreeTables<float>&, const uint32_t*, int64_t, float*);
template void WalkTrees(const TreeTables<double>&, const uint64_t*, int64_t, double*);

}  // namespace onnxd::simd
