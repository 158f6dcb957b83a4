#include "engine/ops/ml/predictor.h"

#include <cmath>
#include <numbers>

#include "engine/base/memory.h"
#include "engine/base/text.h"
#include "engine/base/work_meter.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

constexpr int64_t kOperationsPerTask = 20'000;

template <typename T>
T Logistic(T x) {
  return 1 / (1 + std::exp(-x));
}

// Uses Winitzki's approximation of the inverse error function. It is good to three digits only,
// but is what both ONNX's reference and ONNX Runtime mean by PROBIT.
template <typename T>
T Probit(T probability) {
  constexpr double kShape = 0.147;
  const double x = 2.0 * probability - 1;
  const double log = std::log((1 - x) * (1 + x));
  const double middle = 2 / (std::numbers::pi * kShape) + log / 2;
  const double root = std::sqrt(std::sqrt(middle * middle - log / kShape) - middle);
  return static_cast<T>(std::copysign(std::numbers::sqrt2 * root, x));
}

template <typename T>
void Softmax(std::span<T> scores, bool zeros_stay) {
  const T largest = scores[BestOf(scores)];
  T sum = 0;
  for (T& score : scores) {
    score = zeros_stay && std::abs(score) <= T{1e-7f} ? 0 : std::exp(score - largest);
    sum += score;
  }
  for (T& score : scores) score /= sum;
}

int64_t RowCount(Dims features) { return features.size() == 1 ? 1 : features[0]; }

}  // namespace

void CopyAsFloats(const Tensor& from, int64_t first, int64_t count, float* to) {
  FeatureTypes::Visit(from.dtype(),
                      [&]<typename T>() { std::copy_n(from.data<T>() + first, count, to); });
}

PostTransform ReadPostTransform(NodeReader& node) {
  using enum PostTransform;
  return node.Choice<PostTransform>("post_transform", {{"NONE", kNone},
                                                       {"SOFTMAX", kSoftmax},
                                                       {"LOGISTIC", kLogistic},
                                                       {"SOFTMAX_ZERO", kSoftmaxZero},
                                                       {"PROBIT", kProbit}});
}

template <typename T>
void TransformScores(PostTransform transform, std::span<T> scores) {
  if (transform == PostTransform::kProbit) {
    for (T& score : scores) score = Probit(score);
  } else if (transform == PostTransform::kNone || scores.size() < 2) {
    return;
  } else if (transform == PostTransform::kLogistic) {
    for (T& score : scores) score = Logistic(score);
  } else {
    Softmax(scores, transform == PostTransform::kSoftmaxZero);
  }
}
template void TransformScores(PostTransform, std::span<float>);
template void TransformScores(PostTransform, std::span<double>);

void SpreadOverTwoClasses(float score, LoneScore kind, PostTransform transform, float* both) {
  const bool logistic = transform == PostTransform::kLogistic;
  both[0] = kind == LoneScore::kMargin || logistic ? -score : 1 - score;
  both[1] = score;
  if (logistic || transform == PostTransform::kProbit) {
    TransformScores(transform, std::span(both, 2));
  }
}

absl::StatusOr<Tensor> ReadStringsOrInts(NodeReader& node, std::string_view strings_name,
                                         std::string_view ints_name) {
  const std::vector<std::string> strings = node.Strings(strings_name);
  const std::vector<int64_t> ints = node.Ints(ints_name);
  if (strings.empty() == ints.empty()) {
    return Invalid("exactly one of the attributes %s and %s must hold values, but %s",
                   Quoted(strings_name), Quoted(ints_name),
                   ints.empty() ? "neither does" : "both do");
  }
  return ints.empty() ? Tensor::Vector<std::string>(strings) : Tensor::Vector<int64_t>(ints);
}

absl::Status CheckLength(std::string_view name, size_t length, int64_t expected,
                         std::string_view reason) {
  if (std::cmp_equal(length, expected)) return absl::OkStatus();
  return Invalid("attribute %s must hold %s, one for each %s, but holds %d", Quoted(name),
                 Counted(expected, "value"), reason, length);
}

const float* Predictor::Block::Row(int64_t row, float* buffer) const {
  const int64_t first = (first_row + row) * input.dim(-1);
  if (input.dtype() == DType::kFloat32) return input.data<float>() + first;
  CopyAsFloats(input, first, input.dim(-1), buffer);
  return buffer;
}

DType Predictor::OutputType(const NodeInfo& /*node*/, int output) const {
  return output == score_output() ? signature_.score_type : signature_.labels.dtype();
}

absl::Status Predictor::Infer(InferContext& ctx) const {
  const ValueInfo& x = ctx.input(0);
  if (x.rank() != 1 && x.rank() != 2) {
    return Invalid("the input must be [rows,features] or [features], but has rank %d", x.rank());
  }
  const int64_t features = x.dim(-1);
  const bool more = signature_.allows_more_features;
  if (SurelyDiffer(features, signature_.features) && (!more || features < signature_.features)) {
    return Invalid("the model reads %s%s, but the input's rows have %d", more ? "at least " : "",
                   Counted(signature_.features, "feature"), features);
  }
  if (signature_.labels) ctx.set_output_shape(0, Shape{RowCount(x.shape)});
  ctx.set_output_shape(score_output(), Shape{RowCount(x.shape), signature_.scores});
  return absl::OkStatus();
}

Kernel Predictor::Prepare(const PrepareContext& ctx) const {
  const int64_t rows = RowCount(ctx.input(0).shape);
  const int64_t worth_a_task = CeilDiv(kOperationsPerTask, signature_.operations_per_row);
  const int64_t block_rows = std::min(
      signature_.block_rows, RoundUp(std::max(worth_a_task, CeilDiv(rows, ctx.workers())), 8));
  const int64_t score_bytes = signature_.scores * ElementSize(signature_.score_type);
  // Each worker's scratch: the predictor's own, the classes, and the scores if that output is
  // absent.
  const int64_t classes_at = RoundUp(signature_.scratch_bytes, kAlignment);
  const int64_t scores_at = classes_at + block_rows * int64_t{sizeof(int64_t)};
  const int64_t worker_bytes = RoundUp(
      scores_at + (ctx.has_output(score_output()) ? 0 : block_rows * score_bytes), kAlignment);

  const auto predict_block = [=, this](RunContext& run, int64_t first, int worker) {
    std::byte* scratch = run.scratch() + worker * worker_bytes;
    auto* scores = run.output<std::byte>(score_output());
    const Block block = {run.input_tensor(0),
                         first,
                         std::min(block_rows, rows - first),
                         scratch,
                         scores != nullptr ? scores + first * score_bytes : scratch + scores_at,
                         reinterpret_cast<int64_t*>(scratch + classes_at)};
    Predict(block);
    const Tensor& labels = signature_.labels;
    if (!labels || !run.has_output(0)) return;
    TypeList<int64_t, std::string>::Visit(labels.dtype(), [&]<typename T>() {
      T* chosen = run.output<T>(0) + first;
      for (int64_t i = 0; i < block.rows; ++i) chosen[i] = labels.data<T>()[block.classes[i]];
    });
  };
  const int64_t grain = CeilDiv(worth_a_task, block_rows);
  const int64_t block_work = block_rows * signature_.operations_per_row;
  const int64_t longest_label = signature_.labels ? LongestText(signature_.labels) : 0;
  Kernel kernel = [=](RunContext& run) {
    RETURN_IF_ERROR(CheckTextFits(longest_label, rows));
    const auto predict_range = [&](int64_t begin, int64_t end, int worker) {
      WorkMeter meter(run.parallel());
      for (int64_t block = begin; block < end && !meter.ShouldStop(block_work); ++block) {
        predict_block(run, block * block_rows, worker);
      }
    };
    run.parallel().ForRanges(CeilDiv(rows, block_rows), grain, predict_range);
    return rows > block_rows ? run.CheckInterrupt() : absl::OkStatus();
  };
  kernel.scratch_bytes =
      worker_bytes * Parallel::WorkersFor(ctx.workers(), CeilDiv(rows, block_rows), grain);
  return kernel;
}

std::optional<int> Predictor::BatchAxis(const BatchContext& ctx, int /*output*/) const {
  if (ctx.input(0).rank() == 2 && ctx.batch_axis(0) == 0) return 0;
  return std::nullopt;
}

double Predictor::Flops(const NodeInfo& node) const {
  return static_cast<double>(RowCount(node.input(0).shape)) * signature_.operations_per_row;
}

}  // namespace onnxd
