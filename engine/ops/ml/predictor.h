// What the classifiers and regressors of ai.onnx.ml share: each turns rows of features into rows of
// scores, and a classifier also picks a label for each row.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "engine/graph/operator_registry.h"

namespace onnxd {

using FeatureTypes = TypeList<float, double, int64_t, int32_t>;

// Converts `count` elements of a tensor of one of the FeatureTypes, from `first` on.
void CopyAsFloats(const Tensor& from, int64_t first, int64_t count, float* to);

// Numbered as in TreeEnsemble's attribute.
enum class PostTransform : uint8_t { kNone, kSoftmax, kLogistic, kSoftmaxZero, kProbit };
PostTransform ReadPostTransform(NodeReader& node);

// As in ONNX Runtime, against which converters are tested, only kProbit changes a row that has a
// single score.
template <typename T>
void TransformScores(PostTransform transform, std::span<T> scores);

// Two-class models often compute the second class's score alone. This convention gives both
// classes' final scores, as in ONNX Runtime: the first is 1 - score for a probability, or -score
// for a margin, and neither softmax applies.
enum class LoneScore : uint8_t { kProbability, kMargin };
void SpreadOverTwoClasses(float score, LoneScore kind, PostTransform transform, float* both);

// A vector of strings or int64, from whichever of two attributes is given. Exactly one must be.
absl::StatusOr<Tensor> ReadStringsOrInts(NodeReader& node, std::string_view strings_name,
                                         std::string_view ints_name);

// Refuses an attribute that does not hold `expected` values. `reason` ends "one for each ...".
absl::Status CheckLength(std::string_view name, size_t length, int64_t expected,
                         std::string_view reason);

// The position of the first of the largest values.
template <typename T>
int64_t BestOf(std::span<T> values) {
  return std::ranges::max_element(values) - values.begin();
}

class Predictor : public Operator {
 public:
  struct Signature {
    int64_t features = 0;
    // True for trees, which list only the features that they read, so the input may have more.
    bool allows_more_features = false;
    int64_t scores = 0;
    DType score_type = DType::kFloat32;
    // The class labels; null for a regressor.
    Tensor labels;
    // The maximum number of rows in a Block, and the scratch memory for that many.
    int64_t block_rows = 16;
    int64_t scratch_bytes = 0;
    int64_t operations_per_row = 1;
  };

  DType OutputType(const NodeInfo& node, int output) const final;
  absl::Status Infer(InferContext& ctx) const final;
  Kernel Prepare(const PrepareContext& ctx) const final;
  std::optional<int> BatchAxis(const BatchContext& ctx, int output) const final;
  double Flops(const NodeInfo& node) const final;

 protected:
  // Consecutive rows of the input, and where their results go.
  struct Block {
    // One row as floats. `buffer` is large enough for it, and is used unless the input is float32.
    const float* Row(int64_t row, float* buffer) const;

    const Tensor& input;
    int64_t first_row;
    int64_t rows;
    std::byte* scratch;
    void* scores;
    // For a classifier: the index of each row's predicted label.
    int64_t* classes;
  };

  explicit Predictor(Signature signature) : signature_(std::move(signature)) {}
  const Signature& signature() const { return signature_; }

  virtual void Predict(const Block& block) const = 0;

 private:
  int score_output() const { return signature_.labels ? 1 : 0; }

  Signature signature_;
};

}  // namespace onnxd
