// TreeEnsembleRegressor, TreeEnsembleClassifier and TreeEnsemble.
#include <array>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/ops/ml/forest.h"
#include "engine/ops/ml/predictor.h"

namespace onnxd {
namespace {

using simd::VoteRule;

constexpr int64_t kMaxTargets = int64_t{1} << 24;

// Post-processing of the trees' aggregated votes.
struct Finish {
  bool average = false;
  // Added to the first scores.
  std::vector<double> base_values;
  PostTransform transform = PostTransform::kNone;
  Tensor labels;
  // For a binary classifier whose trees vote for only one class: that class, and what its score
  // means.
  std::optional<int> lone_class;
  LoneScore lone_score = LoneScore::kMargin;
  DType score_type = DType::kFloat32;
};

template <typename T>
class TreeEnsemble final : public Predictor {
 public:
  TreeEnsemble(Forest<T> forest, int64_t targets, Finish finish)
      : Predictor({.features = forest.features(),
                   .allows_more_features = true,
                   .scores = targets,
                   .score_type = finish.score_type,
                   .labels = finish.labels,
                   .block_rows = forest.block_rows(),
                   .scratch_bytes =
                       forest.key_bytes() + forest.block_rows() * targets * int64_t{sizeof(T)},
                   .operations_per_row = 4 * forest.steps_per_row() + targets}),
        forest_(std::move(forest)),
        finish_(std::move(finish)) {}

 private:
  void Predict(const Block& block) const override {
    const int64_t targets = signature().scores;
    T* votes = reinterpret_cast<T*>(block.scratch + forest_.key_bytes());
    forest_.Score(block.input, block.first_row, block.rows, block.scratch, votes);
    for (int64_t row = 0; row < block.rows; ++row) {
      block.classes[row] = FinishRow({votes + row * targets, static_cast<size_t>(targets)});
    }
    TypeList<float, double>::Visit(finish_.score_type, [&]<typename Score>() {
      std::copy_n(votes, block.rows * targets, static_cast<Score*>(block.scores));
    });
  }

  // Post-processes one row's scores, and returns the predicted class.
  int64_t FinishRow(std::span<T> scores) const {
    if (finish_.average && forest_.tree_count() > 0) {
      for (T& score : scores) score /= forest_.tree_count();
    }
    for (size_t i = 0; i < finish_.base_values.size(); ++i) {
      scores[i] += static_cast<T>(finish_.base_values[i]);
    }
    if (!finish_.lone_class) {
      const int64_t best = BestOf(scores);
      TransformScores(finish_.transform, scores);
      return best;
    }
    const T lone = scores[*finish_.lone_class];
    if (*finish_.lone_class == 0 && finish_.base_values.size() < 2) {
      std::array<float, 2> both;
      SpreadOverTwoClasses(lone, finish_.lone_score, finish_.transform, both.data());
      std::ranges::copy(both, scores.begin());
    } else {
      TransformScores(finish_.transform, scores);
    }
    return lone > (finish_.lone_score == LoneScore::kProbability ? 0.5 : 0) ? 1 : 0;
  }

  Forest<T> forest_;
  Finish finish_;
};

OperatorOr MakeEnsemble(const NodeReader& node, const ForestDescription& trees, Finish finish) {
  return TypeList<double, float>::Visit(node.input(0).dtype, [&]<typename T>() -> OperatorOr {
    ASSIGN_OR_RETURN(Forest<T> forest, Forest<T>::Build(trees));
    return std::make_shared<TreeEnsemble<T>>(std::move(forest), trees.targets, std::move(finish));
  });
}

std::vector<double> TensorNumbers(NodeReader& node, std::string_view name) {
  const Tensor tensor = node.TensorValue(name);
  if (!tensor) return {};
  constexpr DTypeSet kFloats = {DType::kFloat16, DType::kFloat32, DType::kFloat64};
  if (!kFloats.contains(tensor.dtype()) && !IsInteger(tensor.dtype())) {
    node.Refuse(
        Invalid("attribute %s must hold numbers, but is %s", Quoted(name), tensor.TypeString()));
    return {};
  }
  std::vector<double> numbers(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) numbers[i] = tensor.DoubleAt(i);
  return numbers;
}

// From version 3 on, a list of floats may be a tensor instead, so as to hold doubles.
std::vector<double> Numbers(NodeReader& node, std::string_view name) {
  const std::string tensor_name = absl::StrCat(name, "_as_tensor");
  const std::vector<float> floats = node.Floats(name);
  std::vector<double> numbers = TensorNumbers(node, tensor_name);
  if (floats.empty()) return numbers;
  if (!numbers.empty()) {
    node.Refuse(Invalid("only one of the attributes %s and %s may be given, but both are",
                        Quoted(name), Quoted(tensor_name)));
  }
  return {floats.begin(), floats.end()};
}

// Reads attributes that are the columns of one table, and so must be equally long.
class TableReader {
 public:
  TableReader(NodeReader& node, std::string first_column)
      : node_(node), first_name_(std::move(first_column)), first_(node.Ints(first_name_)) {}

  const std::vector<int64_t>& first() const { return first_; }
  int64_t rows() const { return std::ssize(first_); }

  std::vector<int64_t> Ints(std::string_view name) { return Checked(name, node_.Ints(name)); }
  std::vector<int64_t> IntsOrZeros(std::string_view name) {
    std::vector<int64_t> column = node_.Ints(name);
    return column.empty() ? std::vector<int64_t>(rows()) : Checked(name, std::move(column));
  }
  template <typename T>
  std::vector<T> Checked(std::string_view name, std::vector<T> column) {
    node_.Refuse(CheckLength(name, column.size(), rows(), "in " + Quoted(first_name_)));
    return column;
  }

 private:
  NodeReader& node_;
  std::string first_name_;
  std::vector<int64_t> first_;
};

absl::Status CheckPosition(std::string_view name, int64_t position, int64_t count) {
  if (position >= 0 && position < count) return absl::OkStatus();
  return Invalid("attribute %s must hold values in [0, %d), but holds %d", Quoted(name), count,
                 position);
}

int64_t CheckedTargets(NodeReader& node, int64_t targets) {
  if (targets < 1 || targets > kMaxTargets) {
    node.Refuse(
        Invalid("the number of targets must be in [1, %d], but is %d", kMaxTargets, targets));
  }
  return targets;
}

absl::StatusOr<TreeTest> ParseTest(std::string_view mode) {
  constexpr std::array<std::string_view, 8> kModes = {
      "BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "", "LEAF"};
  const auto* found = std::ranges::find(kModes, mode);
  if (mode.empty() || found == kModes.end()) {
    return Invalid(
        "attribute \"nodes_modes\" must hold LEAF or BRANCH_LEQ, _LT, _GTE, _GT, _EQ or _NEQ, but "
        "holds %s",
        Quoted(mode));
  }
  return static_cast<TreeTest>(found - kModes.begin());
}

// Finds a node's row by its tree id and node id. Converters list each tree's nodes together
// and number them from 0, so only nodes that break this pattern need an entry.
class NodeRows {
 public:
  static absl::StatusOr<NodeRows> Of(Dims trees, Dims ids) {
    NodeRows rows;
    for (int64_t row = 0; row < std::ssize(trees); ++row) {
      if (rows.Find(trees[row], ids[row])) {
        return Invalid("node %d of tree %d is defined twice", ids[row], trees[row]);
      }
      Run& run = rows.runs_.try_emplace(trees[row], Run{.first = row}).first->second;
      if (ids[row] == run.length && row == run.first + run.length) {
        ++run.length;
      } else {
        rows.strays_[{trees[row], ids[row]}] = row;
      }
    }
    return rows;
  }

  std::optional<int64_t> Find(int64_t tree, int64_t id) const {
    const auto run = runs_.find(tree);
    if (run != runs_.end() && id >= 0 && id < run->second.length) return run->second.first + id;
    const auto stray = strays_.find({tree, id});
    return stray != strays_.end() ? std::optional(stray->second) : std::nullopt;
  }

 private:
  struct Run {
    int64_t first;
    int64_t length = 0;
  };

  absl::flat_hash_map<int64_t, Run> runs_;
  absl::flat_hash_map<std::pair<int64_t, int64_t>, int64_t> strays_;
};

// The form of versions 1 and 3, where a node is identified by its tree id and node id.
class NumberedTrees {
 public:
  // `prefix` starts the names of the votes' attributes: "class" or "target".
  NumberedTrees(NodeReader& node, std::string_view prefix)
      : ids_name_(absl::StrCat(prefix, "_ids")),
        leaves_name_(absl::StrCat(prefix, "_nodeids")),
        nodes_(node, "nodes_treeids"),
        votes_(node, absl::StrCat(prefix, "_treeids")),
        ids_(nodes_.Ints("nodes_nodeids")),
        features_(nodes_.Ints("nodes_featureids")),
        if_true_(nodes_.Ints("nodes_truenodeids")),
        if_false_(nodes_.Ints("nodes_falsenodeids")),
        missing_(nodes_.IntsOrZeros("nodes_missing_value_tracks_true")),
        modes_(nodes_.Checked("nodes_modes", node.Strings("nodes_modes"))),
        thresholds_(nodes_.Checked("nodes_values", Numbers(node, "nodes_values"))),
        leaves_(votes_.Ints(leaves_name_)),
        targets_(votes_.Ints(ids_name_)) {
    const std::string weights_name = absl::StrCat(prefix, "_weights");
    weights_ = votes_.Checked(weights_name, Numbers(node, weights_name));
    node.Ignore("nodes_hitrates");
    node.Ignore("nodes_hitrates_as_tensor");
  }

  const std::vector<int64_t>& targets() const { return targets_; }
  const std::vector<double>& weights() const { return weights_; }

  // Call it once, and only if the NodeReader has recorded no error.
  absl::StatusOr<ForestDescription> Describe(int64_t targets) {
    ForestDescription trees = {.targets = targets};
    RETURN_IF_ERROR(AddNodes(trees));
    RETURN_IF_ERROR(AddVotes(trees));
    return trees;
  }

 private:
  absl::StatusOr<int64_t> Find(std::string_view attribute, int64_t tree, int64_t id) const {
    if (const std::optional<int64_t> row = rows_.Find(tree, id)) return *row;
    return Invalid("attribute %s names node %d of tree %d, but there is no such node",
                   Quoted(attribute), id, tree);
  }

  absl::Status AddNodes(ForestDescription& trees) {
    const std::vector<int64_t>& tree_of = nodes_.first();
    ASSIGN_OR_RETURN(rows_, NodeRows::Of(tree_of, ids_));
    trees.nodes.resize(nodes_.rows());
    std::vector<bool> has_parent(nodes_.rows());
    for (int64_t i = 0; i < nodes_.rows(); ++i) {
      ForestDescription::Node& node = trees.nodes[i];
      ASSIGN_OR_RETURN(node.test, ParseTest(modes_[i]));
      if (node.test == TreeTest::kLeaf) continue;
      node.missing_is_true = missing_[i] != 0;
      node.feature = features_[i];
      node.threshold = thresholds_[i];
      ASSIGN_OR_RETURN(node.if_true, Find("nodes_truenodeids", tree_of[i], if_true_[i]));
      ASSIGN_OR_RETURN(node.if_false, Find("nodes_falsenodeids", tree_of[i], if_false_[i]));
      has_parent[node.if_true] = has_parent[node.if_false] = true;
    }
    // A tree's root is its first node without a parent. Pruning leaves other such nodes behind.
    absl::flat_hash_map<int64_t, bool> has_root;
    for (int64_t i = 0; i < nodes_.rows(); ++i) {
      if (!has_parent[i] && !std::exchange(has_root[tree_of[i]], true)) trees.roots.push_back(i);
    }
    for (const int64_t tree : tree_of) {
      if (!has_root[tree]) return Invalid("tree %d has no root: its nodes form a cycle", tree);
    }
    return absl::OkStatus();
  }

  absl::Status AddVotes(ForestDescription& trees) {
    // Each vote's node id is replaced by that node's row.
    std::vector<int64_t> voters = std::move(leaves_);
    for (int64_t i = 0; i < votes_.rows(); ++i) {
      RETURN_IF_ERROR(CheckPosition(ids_name_, targets_[i], trees.targets));
      // Old converters also give weights to inner nodes, where no walk ends.
      ASSIGN_OR_RETURN(voters[i], Find(leaves_name_, votes_.first()[i], voters[i]));
      ++trees.nodes[voters[i]].count;
    }
    int64_t first = 0;
    for (ForestDescription::Node& node : trees.nodes) {
      node.first = first;
      first += std::exchange(node.count, 0);
    }
    trees.votes.resize(votes_.rows());
    for (int64_t i = 0; i < votes_.rows(); ++i) {
      ForestDescription::Node& node = trees.nodes[voters[i]];
      trees.votes[node.first + node.count++] = {weights_[i], static_cast<uint32_t>(targets_[i])};
    }
    return absl::OkStatus();
  }

  std::string ids_name_;
  std::string leaves_name_;
  TableReader nodes_;
  TableReader votes_;
  std::vector<int64_t> ids_;
  std::vector<int64_t> features_;
  std::vector<int64_t> if_true_;
  std::vector<int64_t> if_false_;
  std::vector<int64_t> missing_;
  std::vector<std::string> modes_;
  std::vector<double> thresholds_;
  std::vector<int64_t> leaves_;
  std::vector<int64_t> targets_;
  std::vector<double> weights_;
  NodeRows rows_;
};

// Numbered as in TreeEnsemble's attribute.
enum class Aggregate : uint8_t { kAverage, kSum, kMin, kMax };

void SetAggregate(Aggregate aggregate, ForestDescription& trees, Finish& finish) {
  finish.average = aggregate == Aggregate::kAverage;
  if (aggregate == Aggregate::kMin) trees.rule = VoteRule::kMin;
  if (aggregate == Aggregate::kMax) trees.rule = VoteRule::kMax;
}

// For decision_leaf and decision_path, skl2onnx writes a one-target regressor that repeats each
// leaf's vote once for every class. ONNX Runtime counts it once, and so does this. Votes that
// differ are added up, as the specification says.
void DropRepeatedVotes(ForestDescription& trees) {
  for (ForestDescription::Node& leaf : trees.nodes) {
    const auto votes = std::span(trees.votes).subspan(leaf.first, leaf.count);
    const auto repeats_first = [&](const auto& vote) { return vote.weight == votes[0].weight; };
    if (leaf.count > 1 && std::ranges::all_of(votes, repeats_first)) leaf.count = 1;
  }
}

OperatorOr MakeRegressor(NodeReader& node) {
  using enum Aggregate;
  NumberedTrees numbered(node, "target");
  const int64_t targets = CheckedTargets(node, node.Int("n_targets"));
  const auto aggregate = node.Choice<Aggregate>(
      "aggregate_function", {{"SUM", kSum}, {"AVERAGE", kAverage}, {"MIN", kMin}, {"MAX", kMax}});
  Finish finish = {.base_values = Numbers(node, "base_values"),
                   .transform = ReadPostTransform(node)};
  if (!node.faults().empty()) return nullptr;
  if (!finish.base_values.empty()) {
    RETURN_IF_ERROR(CheckLength("base_values", finish.base_values.size(), targets, "target"));
  }
  ASSIGN_OR_RETURN(ForestDescription trees, numbered.Describe(targets));
  if (targets == 1) DropRepeatedVotes(trees);
  SetAggregate(aggregate, trees, finish);
  return MakeEnsemble(node, trees, std::move(finish));
}

OperatorOr MakeClassifier(NodeReader& node) {
  NumberedTrees numbered(node, "class");
  Finish finish = {.base_values = Numbers(node, "base_values"),
                   .transform = ReadPostTransform(node)};
  ASSIGN_OR_RETURN(finish.labels,
                   ReadStringsOrInts(node, "classlabels_strings", "classlabels_int64s"));
  const int64_t classes = CheckedTargets(node, finish.labels.size());
  if (!node.faults().empty()) return nullptr;
  // Converters leave out the base values of the last classes, but never add any.
  if (std::ssize(finish.base_values) > classes) {
    return CheckLength("base_values", finish.base_values.size(), classes, "class");
  }
  ASSIGN_OR_RETURN(const ForestDescription trees, numbered.Describe(classes));
  const std::vector<int64_t>& voted = numbered.targets();
  if (classes == 2 && !voted.empty() && std::ranges::count(voted, voted[0]) == std::ssize(voted)) {
    finish.lone_class = voted[0];
    if (std::ranges::min(numbered.weights()) >= 0) finish.lone_score = LoneScore::kProbability;
  }
  return MakeEnsemble(node, trees, std::move(finish));
}

// Gives each kMember node its range of the members, in which NaN ends each set.
absl::Status AssignMembers(ForestDescription& trees) {
  auto next = trees.members.begin();
  for (ForestDescription::Node& node : trees.nodes) {
    if (node.test != TreeTest::kMember) continue;
    if (next == trees.members.end()) {
      return Invalid(
          "attribute \"membership_values\" must hold a set for each BRANCH_MEMBER node, but holds "
          "fewer");
    }
    const auto end =
        std::find_if(next, trees.members.end(), [](double x) { return std::isnan(x); });
    node.first = next - trees.members.begin();
    node.count = end - next;
    next = end == trees.members.end() ? end : end + 1;
  }
  if (next == trees.members.end()) return absl::OkStatus();
  return Invalid(
      "attribute \"membership_values\" must hold a set for each BRANCH_MEMBER node, but holds "
      "more");
}

// The form of version 5, where tests and leaves are identified by their positions in two tables.
OperatorOr MakeTreeEnsemble(NodeReader& node) {
  TableReader tests(node, "nodes_featureids");
  const auto modes = tests.Checked("nodes_modes", TensorNumbers(node, "nodes_modes"));
  const auto splits = tests.Checked("nodes_splits", TensorNumbers(node, "nodes_splits"));
  const auto missing = tests.IntsOrZeros("nodes_missing_value_tracks_true");
  constexpr std::array<std::string_view, 2> kChildNames = {"nodes_falsenodeids",
                                                           "nodes_truenodeids"};
  const std::array children = {tests.Ints(kChildNames[0]), tests.Ints(kChildNames[1])};
  const std::array are_leaves = {tests.Ints("nodes_falseleafs"), tests.Ints("nodes_trueleafs")};
  TableReader leaves(node, "leaf_targetids");
  const auto weights = leaves.Checked("leaf_weights", TensorNumbers(node, "leaf_weights"));
  node.Ignore("nodes_hitrates");
  ForestDescription trees = {.roots = node.Ints("tree_roots"),
                             .members = TensorNumbers(node, "membership_values"),
                             .targets = CheckedTargets(node, node.Int("n_targets"))};
  const int64_t aggregate = node.Int("aggregate_function");
  const int64_t transform = node.Int("post_transform");
  node.Refuse(CheckPosition("aggregate_function", aggregate, 4));
  node.Refuse(CheckPosition("post_transform", transform, 5));
  if (!node.faults().empty()) return nullptr;

  for (const int64_t root : trees.roots) {
    RETURN_IF_ERROR(CheckPosition("tree_roots", root, tests.rows()));
  }
  for (int64_t i = 0; i < tests.rows(); ++i) {
    if (!(modes[i] >= 0 && modes[i] <= static_cast<int>(TreeTest::kMember))) {
      return Invalid("attribute \"nodes_modes\" must hold 0 to 6, but holds %g", modes[i]);
    }
    std::array<int64_t, 2> next;
    for (const int side : {0, 1}) {
      const bool leaf = are_leaves[side][i] != 0;
      RETURN_IF_ERROR(
          CheckPosition(kChildNames[side], children[side][i], (leaf ? leaves : tests).rows()));
      next[side] = children[side][i] + (leaf ? tests.rows() : 0);
    }
    trees.nodes.push_back({static_cast<TreeTest>(static_cast<int>(modes[i])), missing[i] != 0,
                           tests.first()[i], splits[i], next[1], next[0]});
  }
  for (int64_t i = 0; i < leaves.rows(); ++i) {
    RETURN_IF_ERROR(CheckPosition("leaf_targetids", leaves.first()[i], trees.targets));
    trees.nodes.push_back({.first = i, .count = 1});
    trees.votes.push_back({weights[i], static_cast<uint32_t>(leaves.first()[i])});
  }
  RETURN_IF_ERROR(AssignMembers(trees));

  const bool doubles = node.input(0).dtype == DType::kFloat64;
  Finish finish = {.transform = static_cast<PostTransform>(transform),
                   .score_type = doubles ? DType::kFloat64 : DType::kFloat32};
  SetAggregate(static_cast<Aggregate>(aggregate), trees, finish);
  return MakeEnsemble(node, trees, std::move(finish));
}

}  // namespace

void RegisterTreeOps(OperatorRegistry& ops) {
  ops.Add({.name = "TreeEnsembleRegressor",
           .domain = kMlDomain,
           .versions = {1, 3, 5},
           .types = FeatureTypes::kSet,
           .make = MakeRegressor});
  ops.Add({.name = "TreeEnsembleClassifier",
           .domain = kMlDomain,
           .versions = {1, 3, 5},
           .types = FeatureTypes::kSet,
           .make = MakeClassifier});
  ops.Add({.name = "TreeEnsemble",
           .domain = kMlDomain,
           .versions = {5},
           .types = {DType::kFloat32, DType::kFloat64},
           .make = MakeTreeEnsemble});
}

}  // namespace onnxd
