// Scores the classes of a text or an image, or the relevance of a text to a query.
#include "engine/base/status.h"
#include "server/servables/task/class_scores.h"
#include "server/servables/task/heads.h"

namespace onnxd {
namespace {

class ClassifierHead final : public Head {
 public:
  ClassifierHead(const TaskInfo& info, ScoreFunction function)
      : reranks_(info.kind == TaskKind::kRerank), labels_(info.labels), function_(function) {}

  absl::StatusOr<std::vector<Tensor>> Apply(const TaskItem&, std::span<const Tensor> outputs,
                                            const TaskOptions& options) const override {
    const Tensor& logits = outputs[0];
    if (logits.size() != std::ssize(labels_)) {
      return Invalid("expected the graph to give a logit for each of %d labels, but it gave %s",
                     labels_.size(), logits.TypeString());
    }
    ASSIGN_OR_RETURN(Tensor scores, Tensor::Vector(logits.values<float>()));
    ApplyScoreFunction(options.score_function.value_or(function_), scores.mutable_values<float>());
    const int64_t best = BestClass(scores.values<float>());
    if (reranks_) return std::vector{scores.View({}, best)};
    ASSIGN_OR_RETURN(Tensor label, Tensor::Scalar(labels_[best]));
    return std::vector{std::move(label), scores.View({}, best), scores};
  }

 private:
  const bool reranks_;
  const std::vector<std::string> labels_;
  const ScoreFunction function_;
};

absl::StatusOr<ScoreFunction> UsualFunction(const JsonValue& config, const TaskInfo& info) {
  ASSIGN_OR_RETURN(const std::string problem, config.Get<std::string>("problem_type", ""));
  if (info.kind == TaskKind::kRerank) return ScoreFunction::kSigmoid;
  if (problem == "regression") return ScoreFunction::kNone;
  const bool independent = info.labels.size() == 1 || problem == "multi_label_classification";
  return independent ? ScoreFunction::kSigmoid : ScoreFunction::kSoftmax;
}

}  // namespace

void AddClassifierHead(TaskFolder& folder, Task& task) {
  TaskInfo& info = task.info;
  AddLogits(folder, /*rank=*/2, /*unnamed_classes=*/0, task);
  if (!folder.ok()) return;
  const int64_t classes = std::ssize(info.labels);
  const TensorConfig score{
      .name = std::string(kScoreOutput), .dtype = DType::kFloat32, .dims = {kUnknown}};
  if (info.kind != TaskKind::kRerank) {
    info.outputs = {
        {.name = std::string(kLabelOutput), .dtype = DType::kString, .dims = {kUnknown}},
        score,
        {.name = std::string(kScoresOutput),
         .dtype = DType::kFloat32,
         .dims = {kUnknown, classes}}};
  } else if (classes == 1) {
    info.outputs = {score};
  } else {
    folder.BlameGraph(Invalid("reranking needs one score, but the model has %d classes", classes));
  }
  folder.Read(kModelConfigFile, [&](const JsonValue& config) -> absl::Status {
    ASSIGN_OR_RETURN(const ScoreFunction function, UsualFunction(config, info));
    task.head = std::make_unique<ClassifierHead>(info, function);
    return absl::OkStatus();
  });
}

}  // namespace onnxd
