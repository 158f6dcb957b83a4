// Linear models and support vector machines.
#include <cmath>
#include <numeric>

#include "engine/base/text.h"
#include "engine/kernels/ml/matrix_vector.h"
#include "engine/ops/ml/predictor.h"

namespace onnxd {
namespace {

enum class Similarity : uint8_t { kLinear, kPolynomial, kRbf, kSigmoid };

struct SvmKernel {
  Similarity type = Similarity::kLinear;
  float gamma = 0;
  float offset = 0;
  float degree = 0;
};

SvmKernel ReadSvmKernel(NodeReader& node) {
  using enum Similarity;
  SvmKernel kernel = {node.Choice<Similarity>(
      "kernel_type",
      {{"LINEAR", kLinear}, {"POLY", kPolynomial}, {"RBF", kRbf}, {"SIGMOID", kSigmoid}})};
  const std::vector<float> parameters = node.Floats("kernel_params");
  if (parameters.size() == 3) return {kernel.type, parameters[0], parameters[1], parameters[2]};
  if (!parameters.empty()) {
    node.Refuse(CheckLength("kernel_params", parameters.size(), 3, "of gamma, coef0 and degree"));
  }
  return kernel;
}

// The vectors that each row is compared with: rows of coefficients, or support vectors.
struct Vectors {
  static absl::StatusOr<Vectors> Of(std::string_view attribute, std::span<const float> values,
                                    int64_t count, SvmKernel kernel = {}) {
    if (count < 1 || values.empty() || std::ssize(values) % count != 0) {
      return Invalid("attribute %s must hold %s of equal length, but holds %s", Quoted(attribute),
                     Counted(count, "vector"), Counted(std::ssize(values), "value"));
    }
    ASSIGN_OR_RETURN(Tensor matrix, Tensor::Of(Shape{count, std::ssize(values) / count}, values));
    return Vectors{std::move(matrix), kernel};
  }

  int64_t count() const { return matrix.dim(0); }
  int64_t width() const { return matrix.dim(1); }

  // `scratch_floats` are needed in addition to the scratch for a row of features and its
  // similarities.
  Predictor::Signature SignatureFor(int64_t scores, Tensor labels,
                                    int64_t scratch_floats = 0) const {
    return {.features = width(),
            .scores = scores,
            .labels = std::move(labels),
            .scratch_bytes = (width() + count() + scratch_floats) * int64_t{sizeof(float)},
            .operations_per_row = 2 * matrix.size() + scratch_floats};
  }

  void Compare(const float* row, float* results) const {
    const auto sums =
        kernel.type == Similarity::kRbf ? simd::SquaredDistanceToRows : simd::DotWithRows;
    sums(row, matrix.data<float>(), count(), width(), results);
    if (kernel.type == Similarity::kLinear) return;
    for (float& x : std::span(results, count())) {
      if (kernel.type == Similarity::kRbf) {
        x = std::exp(-kernel.gamma * x);
      } else {
        x = kernel.gamma * x + kernel.offset;
        x = kernel.type == Similarity::kSigmoid ? std::tanh(x) : std::pow(x, kernel.degree);
      }
    }
  }

  Tensor matrix;
  SvmKernel kernel;
};

double Dot(const float* a, const float* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// With one row of coefficients and two labels, the row scores the second class.
class LinearModel final : public Predictor {
 public:
  LinearModel(Vectors coefficients, std::vector<float> intercepts, PostTransform transform,
              const Tensor& labels)
      : Predictor(coefficients.SignatureFor(labels ? labels.size() : coefficients.count(), labels)),
        coefficients_(std::move(coefficients)),
        intercepts_(std::move(intercepts)),
        transform_(transform) {}

 private:
  void Predict(const Block& block) const override {
    const int64_t width = signature().scores;
    for (int64_t row = 0; row < block.rows; ++row) {
      const std::span scores(static_cast<float*>(block.scores) + row * width, width);
      coefficients_.Compare(block.Row(row, reinterpret_cast<float*>(block.scratch)), scores.data());
      for (size_t i = 0; i < intercepts_.size(); ++i) scores[i] += intercepts_[i];
      if (coefficients_.count() == width) {
        block.classes[row] = BestOf(scores);
        TransformScores(transform_, scores);
      } else {
        block.classes[row] = scores[0] > 0 ? 1 : 0;
        SpreadOverTwoClasses(scores[0], LoneScore::kProbability, transform_, scores.data());
      }
    }
  }

  Vectors coefficients_;
  std::vector<float> intercepts_;
  PostTransform transform_;
};

OperatorOr MakeLinearRegressor(NodeReader& node) {
  const int64_t targets = node.Int("targets");
  std::vector<float> intercepts = node.Floats("intercepts");
  const PostTransform transform = ReadPostTransform(node);
  ASSIGN_OR_RETURN(Vectors rows, Vectors::Of("coefficients", node.Floats("coefficients"), targets));
  if (!intercepts.empty()) {
    RETURN_IF_ERROR(CheckLength("intercepts", intercepts.size(), targets, "target"));
  }
  return std::make_shared<LinearModel>(std::move(rows), std::move(intercepts), transform, Tensor());
}

OperatorOr MakeLinearClassifier(NodeReader& node) {
  node.Ignore("multi_class");  // How the model was trained; post_transform says how it is used.
  std::vector<float> intercepts = node.Floats("intercepts");
  const std::vector<float> coefficients = node.Floats("coefficients");
  const PostTransform transform = ReadPostTransform(node);
  ASSIGN_OR_RETURN(const Tensor labels,
                   ReadStringsOrInts(node, "classlabels_strings", "classlabels_ints"));
  int64_t count = labels.size();
  const ValueInfo& x = node.input(0);
  const bool one_row = intercepts.empty() ? x.rank() > 0 && x.dim(-1) == std::ssize(coefficients)
                                          : intercepts.size() == 1;
  if (count == 2 && one_row) count = 1;
  if (!intercepts.empty()) {
    RETURN_IF_ERROR(CheckLength("intercepts", intercepts.size(), count, "class"));
  }
  ASSIGN_OR_RETURN(Vectors rows, Vectors::Of("coefficients", coefficients, count));
  return std::make_shared<LinearModel>(std::move(rows), std::move(intercepts), transform, labels);
}

class SvmRegressor final : public Predictor {
 public:
  struct Model {
    Vectors vectors;
    std::vector<float> coefficients;
    float rho;
    bool one_class;
    PostTransform transform;
  };

  explicit SvmRegressor(Model model)
      : Predictor(model.vectors.SignatureFor(1, Tensor())), model_(std::move(model)) {}

 private:
  void Predict(const Block& block) const override {
    const int64_t count = model_.vectors.count();
    auto* similarities = reinterpret_cast<float*>(block.scratch);
    for (int64_t row = 0; row < block.rows; ++row) {
      model_.vectors.Compare(block.Row(row, similarities + count), similarities);
      float& score = static_cast<float*>(block.scores)[row];
      score = Dot(similarities, model_.coefficients.data(), count) + model_.rho;
      if (model_.one_class) score = score > 0 ? 1 : -1;
      TransformScores(model_.transform, std::span(&score, 1));
    }
  }

  Model model_;
};

OperatorOr MakeSvmRegressor(NodeReader& node) {
  const SvmKernel kernel = ReadSvmKernel(node);
  const int64_t count = node.Int("n_supports");
  const std::vector<float> support = node.Floats("support_vectors");
  const std::vector<float> rho = node.Floats("rho");
  SvmRegressor::Model model = {.coefficients = node.Floats("coefficients"),
                               .one_class = node.Bool("one_class"),
                               .transform = ReadPostTransform(node)};
  RETURN_IF_ERROR(CheckLength("rho", rho.size(), 1, "target"));
  model.rho = rho[0];
  if (count == 0) {  // Without support vectors, the coefficients are those of a linear model.
    ASSIGN_OR_RETURN(model.vectors, Vectors::Of("coefficients", model.coefficients, 1));
    model.coefficients = {1};
  } else {
    ASSIGN_OR_RETURN(model.vectors, Vectors::Of("support_vectors", support, count, kernel));
    RETURN_IF_ERROR(
        CheckLength("coefficients", model.coefficients.size(), count, "support vector"));
  }
  return std::make_shared<SvmRegressor>(std::move(model));
}

// The class probabilities that best fit those of each class against each other one, by the second
// method of Wu, Lin and Weng (2004) with LIBSVM's stopping rule. It minimizes p'Qp subject to
// sum(p) = 1, one coordinate at a time. `q` is Q, [classes, classes]; `gradient` is scratch.
void CoupleProbabilities(const float* q, std::span<float> p, float* gradient) {
  constexpr int kMaxSweeps = 100;
  const int64_t classes = std::ssize(p);
  std::ranges::fill(p, 1.0f / classes);
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    simd::DotWithRows(p.data(), q, classes, classes, gradient);
    float objective = Dot(p.data(), gradient, classes);
    const auto settled = [&](float g) { return std::abs(g - objective) < 0.005f / classes; };
    if (std::all_of(gradient, gradient + classes, settled)) return;
    for (int64_t i = 0; i < classes; ++i) {
      const float* row = q + i * classes;
      const float step = (objective - gradient[i]) / row[i];
      const float total = 1 + step;
      objective = (objective + step * (step * row[i] + 2 * gradient[i])) / (total * total);
      p[i] += step;
      for (int64_t j = 0; j < classes; ++j) {
        gradient[j] = (gradient[j] + step * row[j]) / total;
        p[j] /= total;
      }
    }
  }
}

// One-vs-one classification, as in LIBSVM. The label is the class with most wins.
class SvmClassifier final : public Predictor {
 public:
  struct Model {
    int64_t classes() const { return labels.size(); }
    int64_t contests() const { return classes() * (classes() - 1) / 2; }
    int64_t scores() const { return slopes.empty() && classes() > 2 ? contests() : classes(); }

    Tensor labels;
    Vectors vectors;
    // Where each class's support vectors start, and where the last one's end.
    std::vector<int64_t> starts;
    // [classes - 1, vectors]: each vector's weight against each class but its own.
    std::vector<float> coefficients;
    std::vector<float> rho;
    // Platt's scaling of each pair's margin; empty if the scores are the margins.
    std::vector<float> slopes;
    std::vector<float> offsets;
    PostTransform transform;
  };

  explicit SvmClassifier(Model model)
      : Predictor(
            model.vectors.SignatureFor(model.scores(), model.labels,
                                       model.contests() + model.classes() * (model.classes() + 1))),
        model_(std::move(model)) {}

 private:
  void Predict(const Block& block) const override {
    auto* similarities = reinterpret_cast<float*>(block.scratch);
    float* features = similarities + model_.vectors.count();
    float* margins = features + model_.vectors.width();
    float* work = margins + model_.contests();
    for (int64_t row = 0; row < block.rows; ++row) {
      model_.vectors.Compare(block.Row(row, features), similarities);
      block.classes[row] = HoldContests(similarities, margins, {work, work + model_.classes()});
      const std::span scores(static_cast<float*>(block.scores) + row * model_.scores(),
                             model_.scores());
      if (model_.slopes.empty() && model_.classes() == 2) {
        const bool plain = model_.transform == PostTransform::kNone;
        SpreadOverTwoClasses(margins[0], plain ? LoneScore::kMargin : LoneScore::kProbability,
                             model_.transform, scores.data());
        continue;
      }
      if (model_.slopes.empty()) {
        std::copy_n(margins, scores.size(), scores.begin());
      } else {
        EstimateProbabilities(margins, scores, work);
      }
      TransformScores(model_.transform, scores);
    }
  }

  int64_t HoldContests(const float* similarities, float* margins, std::span<float> wins) const {
    const auto support = [&](int64_t of, int64_t coefficient_row) {
      const int64_t start = model_.starts[of];
      return Dot(model_.coefficients.data() + coefficient_row * model_.vectors.count() + start,
                 similarities + start, model_.starts[of + 1] - start);
    };
    std::ranges::fill(wins, 0);
    int64_t contest = 0;
    for (int64_t i = 0; i < model_.classes(); ++i) {
      for (int64_t j = i + 1; j < model_.classes(); ++j, ++contest) {
        margins[contest] = support(i, j - 1) + support(j, i) + model_.rho[contest];
        ++wins[margins[contest] > 0 ? i : j];
      }
    }
    return BestOf(wins);
  }

  void EstimateProbabilities(const float* margins, std::span<float> scores, float* q) const {
    constexpr float kLeast = 1e-7f;
    const int64_t classes = model_.classes();
    std::fill_n(q, classes * classes, 0);
    int64_t contest = 0;
    for (int64_t i = 0; i < classes; ++i) {
      for (int64_t j = i + 1; j < classes; ++j, ++contest) {
        const float logit = margins[contest] * model_.slopes[contest] + model_.offsets[contest];
        const float i_wins = std::clamp(1 / (1 + std::exp(logit)), kLeast, 1 - kLeast);
        const float j_wins = 1 - i_wins;
        q[i * classes + i] += j_wins * j_wins;
        q[j * classes + j] += i_wins * i_wins;
        q[i * classes + j] = q[j * classes + i] = -i_wins * j_wins;
      }
    }
    CoupleProbabilities(q, scores, q + classes * classes);
  }

  Model model_;
};

OperatorOr MakeSvmClassifier(NodeReader& node) {
  const SvmKernel kernel = ReadSvmKernel(node);
  const std::vector<float> support = node.Floats("support_vectors");
  const std::vector<int64_t> per_class = node.Ints("vectors_per_class");
  SvmClassifier::Model model = {.starts = {0},
                                .coefficients = node.Floats("coefficients"),
                                .rho = node.Floats("rho"),
                                .slopes = node.Floats("prob_a"),
                                .offsets = node.Floats("prob_b"),
                                .transform = ReadPostTransform(node)};
  ASSIGN_OR_RETURN(model.labels,
                   ReadStringsOrInts(node, "classlabels_strings", "classlabels_ints"));
  const int64_t classes = model.classes();
  for (const int64_t count : per_class) {
    if (count < 0 || count > std::ssize(support)) {
      return Invalid("attribute \"vectors_per_class\" must count the support vectors, but holds %d",
                     count);
    }
    model.starts.push_back(model.starts.back() + count);
  }
  const int64_t count = model.starts.back();
  if (count == 0) {  // A linear model, with one intercept for all classes.
    if (model.rho.empty()) return Invalid("attribute \"rho\" must hold a value, but is empty");
    ASSIGN_OR_RETURN(Vectors rows, Vectors::Of("coefficients", model.coefficients, classes));
    return std::make_shared<LinearModel>(std::move(rows), std::vector(classes, model.rho[0]),
                                         model.transform, model.labels);
  }
  if (classes < 2) return Invalid("there must be at least 2 class labels, but there is 1");
  ASSIGN_OR_RETURN(model.vectors, Vectors::Of("support_vectors", support, count, kernel));
  node.Refuse(CheckLength("vectors_per_class", per_class.size(), classes, "class"));
  node.Refuse(CheckLength("coefficients", model.coefficients.size(), (classes - 1) * count,
                          "support vector and other class"));
  node.Refuse(CheckLength("rho", model.rho.size(), model.contests(), "pair of classes"));
  if (!model.slopes.empty() || !model.offsets.empty()) {
    node.Refuse(CheckLength("prob_a", model.slopes.size(), model.contests(), "pair of classes"));
    node.Refuse(CheckLength("prob_b", model.offsets.size(), model.contests(), "pair of classes"));
  }
  return std::make_shared<SvmClassifier>(std::move(model));
}

}  // namespace

void RegisterLinearSvmOps(OperatorRegistry& ops) {
  const auto add = [&](std::string_view name, OperatorOr (*make)(NodeReader&)) {
    ops.Add({.name = name,
             .domain = kMlDomain,
             .versions = {1},
             .types = FeatureTypes::kSet,
             .make = make});
  };
  add("LinearRegressor", MakeLinearRegressor);
  add("LinearClassifier", MakeLinearClassifier);
  add("SVMRegressor", MakeSvmRegressor);
  add("SVMClassifier", MakeSvmClassifier);
}

}  // namespace onnxd
