#include "engine/ops/ml/forest.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "engine/ops/ml/predictor.h"

namespace onnxd {
namespace {

using simd::kTreeLanes;

// Node numbers and columns are 32 bits wide, and a test becomes a few nodes at most.
constexpr size_t kMaxEntries = size_t{1} << 28;
// The limit on traversal steps per input row, for each node, vote and member in the file. Trees
// that share no nodes need at most 1.
constexpr size_t kMostStepsPerEntry = 64;

}  // namespace

// Emits the nodes in post-order, which gives each one's height and detects cycles.
template <typename T>
class Forest<T>::Builder {
 public:
  Builder(const ForestDescription& description, std::span<const int64_t> features)
      : description_(description), features_(features), placed_(description.nodes.size(), kNew) {}

  absl::StatusOr<simd::TreeRoot> AddTree(int64_t root) {
    absl::InlinedVector<int64_t, 32> path = {root};
    while (!path.empty()) {
      const int64_t at = path.back();
      const Source& node = description_.nodes[at];
      if (placed_[at] == kNew) placed_[at] = kOnPath;
      if (placed_[at] != kOnPath) {
        path.pop_back();
      } else if (node.test == TreeTest::kLeaf) {
        placed_[at] = AddLeaf(node);
      } else if (placed_[node.if_true] == kOnPath || placed_[node.if_false] == kOnPath) {
        return Invalid("a tree must end in leaves, but the node at position %d is part of a cycle",
                       at);
      } else if (placed_[node.if_true] == kNew) {
        path.push_back(node.if_true);
      } else if (placed_[node.if_false] == kNew) {
        path.push_back(node.if_false);
      } else {
        placed_[at] = AddTest(node, placed_[node.if_true], placed_[node.if_false]);
      }
    }
    return simd::TreeRoot{placed_[root], heights_[placed_[root]]};
  }

  // The most steps and votes on a walk from this node.
  int64_t CostFrom(uint32_t node) const { return costs_[node]; }

  // If no leaf has more than one vote, moves each into its leaf, which saves each traversal a cache
  // line.
  bool MoveVotesIntoLeaves() {
    if (description_.rule != simd::VoteRule::kSum || most_votes_ > 1) return false;
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (heights_[i] > 0) continue;
      const simd::TreeVote<T> vote = nodes[i].span > 0 ? votes[nodes[i].low] : simd::TreeVote<T>{};
      nodes[i].low = std::bit_cast<Key>(vote.weight);
      nodes[i].span = vote.target;
    }
    votes.clear();
    return true;
  }

  std::vector<simd::TreeNode<T>> nodes;
  std::vector<simd::TreeVote<T>> votes;

 private:
  using Key = simd::TreeKey<T>;
  using Source = ForestDescription::Node;

  static constexpr uint32_t kNew = ~uint32_t{0};
  static constexpr uint32_t kOnPath = kNew - 1;
  static constexpr Key kMissing = 0;

  uint32_t AddLeaf(const Source& leaf) {
    const size_t first = votes.size();
    for (const auto& vote : std::span(description_.votes).subspan(leaf.first, leaf.count)) {
      // A random forest's leaf lists every class, most of them with weight 0.
      if (vote.weight == 0 && description_.rule == simd::VoteRule::kSum) continue;
      votes.push_back({static_cast<T>(vote.weight), vote.target});
    }
    const auto self = static_cast<uint32_t>(nodes.size());
    nodes.push_back(
        {static_cast<Key>(first), static_cast<Key>(votes.size() - first), 0, {self, self}});
    heights_.push_back(0);
    costs_.push_back(1 + votes.size() - first);
    most_votes_ = std::max(most_votes_, votes.size() - first);
    return self;
  }

  uint32_t AddRange(const Source& test, Key low, Key high, uint32_t inside, uint32_t outside) {
    const auto column = std::ranges::lower_bound(features_, test.feature) - features_.begin();
    nodes.push_back(
        {low, high - low, static_cast<uint32_t>(column * kTreeLanes), {outside, inside}});
    heights_.push_back(std::max(heights_[inside], heights_[outside]) + 1);
    costs_.push_back(std::max(costs_[inside], costs_[outside]) + 1);
    return nodes.size() - 1;
  }

  // A binary search among sorted keys.
  uint32_t AddSearch(const Source& test, std::span<const Key> keys, uint32_t yes, uint32_t no) {
    if (keys.empty()) return no;
    if (keys.size() == 1) return AddRange(test, keys[0], keys[0], yes, no);
    const size_t half = keys.size() / 2;
    const uint32_t lower = AddSearch(test, keys.first(half), yes, no);
    const uint32_t upper = AddSearch(test, keys.subspan(half), yes, no);
    return AddRange(test, kMissing, keys[half - 1], lower, upper);
  }

  uint32_t AddMembership(const Source& test, std::span<const double> members, bool with_missing,
                         uint32_t yes, uint32_t no) {
    std::vector<Key> keys;
    if (with_missing) keys.push_back(kMissing);
    for (const double member : members) {
      if (static_cast<T>(member) == member) keys.push_back(simd::ToTreeKey<T>(member));
    }
    std::ranges::sort(keys);
    return AddSearch(test, keys, yes, no);
  }

  // The highest key of a feature that is below the threshold, or equal to it if that is allowed.
  static Key KeyBelow(double threshold, bool or_equal) {
    const auto nearest = static_cast<T>(threshold);
    const bool passes = or_equal ? nearest <= threshold : nearest < threshold;
    return simd::ToTreeKey(nearest) - (passes ? 0 : 1);
  }

  uint32_t AddTest(const Source& test, uint32_t yes, uint32_t no) {
    using enum TreeTest;
    const bool missing = test.missing_is_true;
    if (test.test == kMember) {
      const auto members = std::span(description_.members).subspan(test.first, test.count);
      return AddMembership(test, members, missing, yes, no);
    }
    // A missing value differs from everything, and nothing compares with a NaN threshold.
    if (test.test == kNotEqual) return AddMembership(test, {&test.threshold, 1}, false, no, yes);
    if (test.test == kEqual || std::isnan(test.threshold)) {
      return AddMembership(test, {&test.threshold, 1}, missing, yes, no);
    }
    const bool below_is_true = test.test == kLessOrEqual || test.test == kLess;
    const Key low = missing == below_is_true ? kMissing : kMissing + 1;
    const Key high = KeyBelow(test.threshold, test.test == kLessOrEqual || test.test == kGreater);
    return below_is_true ? AddRange(test, low, high, yes, no) : AddRange(test, low, high, no, yes);
  }

  const ForestDescription& description_;
  std::span<const int64_t> features_;
  // For each node of the description: its index in `nodes`, kNew or kOnPath.
  std::vector<uint32_t> placed_;
  std::vector<uint32_t> heights_;
  std::vector<uint32_t> costs_;
  size_t most_votes_ = 0;
};

template <typename T>
absl::StatusOr<Forest<T>> Forest<T>::Build(const ForestDescription& description) {
  const size_t entries =
      description.nodes.size() + description.votes.size() + description.members.size();
  if (entries > kMaxEntries) {
    return Unsupported("the trees may have %d nodes, weights and members, but have %d", kMaxEntries,
                       entries);
  }
  Forest forest;
  forest.targets_ = description.targets;
  forest.rule_ = description.rule;
  absl::flat_hash_set<int64_t> features;
  for (const ForestDescription::Node& node : description.nodes) {
    if (node.test == TreeTest::kLeaf) continue;
    if (node.feature < 0 || node.feature >= kMaxElements) {
      return Invalid("attribute \"nodes_featureids\" must hold positions of features, but holds %d",
                     node.feature);
    }
    features.insert(node.feature);
  }
  forest.features_.assign(features.begin(), features.end());
  std::ranges::sort(forest.features_);

  Builder builder(description, forest.features_);
  for (const int64_t root : description.roots) {
    ASSIGN_OR_RETURN(const simd::TreeRoot tree, builder.AddTree(root));
    forest.roots_.push_back(tree);
    forest.steps_per_row_ += builder.CostFrom(tree.node);
  }
  // A block of rows cannot be interrupted, so its work must stay in proportion to the file.
  if (const size_t most = kMostStepsPerEntry * (entries + description.roots.size());
      std::cmp_greater(forest.steps_per_row_, most)) {
    return Unsupported("trees that share their nodes may take %d steps a row, but these take %d",
                       most, forest.steps_per_row_);
  }

  // The remaining nodes are unreachable, but a cycle among them means a broken file.
  for (size_t i = 0; i < description.nodes.size(); ++i)
    RETURN_IF_ERROR(builder.AddTree(i).status());

  const bool leaves_hold_votes = builder.MoveVotesIntoLeaves();
  const auto node_bytes = std::as_bytes(std::span(builder.nodes));
  const auto vote_bytes = std::as_bytes(std::span(builder.votes));
  ASSIGN_OR_RETURN(forest.storage_, Tensor::Allocate(DType::kUint8, Shape{std::ssize(node_bytes) +
                                                                          std::ssize(vote_bytes)}));
  std::byte* nodes = forest.storage_.mutable_data();
  std::byte* votes = std::ranges::copy(node_bytes, nodes).out;
  std::ranges::copy(vote_bytes, votes);
  forest.nodes_ = reinterpret_cast<const simd::TreeNode<T>*>(nodes);
  if (!leaves_hold_votes) forest.votes_ = reinterpret_cast<const simd::TreeVote<T>*>(votes);
  return forest;
}

template <typename T>
int64_t Forest<T>::block_rows() const {
  // A block's keys and scores share the L1 cache with one tree.
  constexpr int64_t kBlockBytes = 24 << 10;
  const int64_t fitting = kBlockBytes / ((columns() + targets_) * int64_t{sizeof(T)});
  return std::clamp<int64_t>(fitting / kTreeLanes, 1, 32) * kTreeLanes;
}

template <typename T>
void Forest<T>::Score(const Tensor& input, int64_t first_row, int64_t rows, std::byte* key_memory,
                      T* scores) const {
  auto* keys = reinterpret_cast<simd::TreeKey<T>*>(key_memory);
  if (features_.empty()) std::memset(keys, 0, key_bytes());
  FeatureTypes::Visit(input.dtype(), [&]<typename Feature>() {
    for (int64_t row = 0; row < rows; ++row) {
      const Feature* from = input.data<Feature>() + (first_row + row) * input.dim(-1);
      const int64_t lane = row % kTreeLanes;
      auto* to = keys + (row - lane) * columns() + lane;
      for (size_t column = 0; column < features_.size(); ++column) {
        to[column * kTreeLanes] = simd::ToTreeKey(static_cast<T>(from[features_[column]]));
      }
    }
  });
  const bool sums = rule_ == simd::VoteRule::kSum;
  const std::span<T> all(scores, rows * targets_);
  std::ranges::fill(all, sums ? 0 : std::numeric_limits<T>::quiet_NaN());
  simd::WalkTrees<T>({nodes_, roots_, votes_, columns(), targets_, rule_}, keys, rows, scores);
  if (!sums) std::ranges::replace_if(all, [](T score) { return std::isnan(score); }, T{0});
}

template class Forest<float>;
template class Forest<double>;

}  // namespace onnxd
