// Tree ensembles. ForestDescription is the form that all versions of the operators are read into,
// and Forest is its layout for inference.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/base/status.h"
#include "engine/kernels/ml/trees.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// Up to kMember, numbered as in TreeEnsemble's nodes_modes.
enum class TreeTest : uint8_t {
  kLessOrEqual,
  kLess,
  kGreaterOrEqual,
  kGreater,
  kEqual,
  kNotEqual,
  kMember,
  kLeaf,
};

// All indices must be in range. Branches may share nodes; cycles are found by Forest::Build.
struct ForestDescription {
  struct Node {
    TreeTest test = TreeTest::kLeaf;
    bool missing_is_true = false;
    int64_t feature = 0;
    double threshold = 0;
    int64_t if_true = 0;
    int64_t if_false = 0;
    // A leaf's range of `votes`, or a kMember node's range of `members`.
    int64_t first = 0;
    int64_t count = 0;
  };

  std::vector<Node> nodes;
  std::vector<int64_t> roots;
  std::vector<simd::TreeVote<double>> votes;
  std::vector<double> members;
  int64_t targets = 0;
  simd::VoteRule rule = simd::VoteRule::kSum;
};

// T is the type in which features are compared and votes are added up: float or double.
template <typename T>
class Forest {
 public:
  static absl::StatusOr<Forest> Build(const ForestDescription& description);

  // One more than the highest feature that is read.
  int64_t features() const { return features_.empty() ? 0 : features_.back() + 1; }
  int64_t tree_count() const { return roots_.size(); }
  int64_t steps_per_row() const { return steps_per_row_; }
  // How many rows to score at a time, and the bytes that their keys take.
  int64_t block_rows() const;
  int64_t key_bytes() const { return block_rows() * columns() * sizeof(T); }

  // Fills `scores`, [rows, targets]. A target without votes gets 0.
  void Score(const Tensor& input, int64_t first_row, int64_t rows, std::byte* key_memory,
             T* scores) const;

 private:
  class Builder;

  int64_t columns() const { return std::max<int64_t>(features_.size(), 1); }

  Tensor storage_;  // The nodes, then the votes.
  const simd::TreeNode<T>* nodes_ = nullptr;
  const simd::TreeVote<T>* votes_ = nullptr;
  std::vector<simd::TreeRoot> roots_;
  // The feature in each column of the keys, in ascending order.
  std::vector<int64_t> features_;
  int64_t targets_ = 0;
  int64_t steps_per_row_ = 0;
  simd::VoteRule rule_ = simd::VoteRule::kSum;
};

}  // namespace onnxd
