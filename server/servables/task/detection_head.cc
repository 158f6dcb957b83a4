// Turns the queries of DETR and its kin into boxes, as transformers' pipeline does.
#include <algorithm>
#include <cmath>

#include "engine/base/status.h"
#include "server/servables/counted_json.h"
#include "server/servables/task/class_scores.h"
#include "server/servables/task/heads.h"

namespace onnxd {
namespace {

// Rounds toward zero. A box may reach past the image's edges.
int64_t WholePixels(float relative, int64_t size) {
  constexpr float kFar = 1e9;
  const float pixels = relative * static_cast<float>(size);
  return std::isnan(pixels) ? 0 : static_cast<int64_t>(std::clamp(pixels, -kFar, kFar));
}

class DetectionHead final : public Head {
 public:
  explicit DetectionHead(std::vector<std::string> labels) : labels_(std::move(labels)) {}

  absl::StatusOr<std::vector<Tensor>> Apply(const TaskItem& item, std::span<const Tensor> outputs,
                                            const TaskOptions& options) const override {
    const Tensor& logits = outputs[0];
    const Tensor& boxes = outputs[1];
    // The last class stands for "no object".
    std::vector<float> scores(labels_.size() + 1);
    RETURN_IF_ERROR(CheckRows(logits, 0, std::ssize(scores)));
    RETURN_IF_ERROR(CheckRows(boxes, logits.dim(1), 4));
    CountedJson json({});
    json.BeginArray();
    for (int64_t query = 0; query < logits.dim(1); ++query) {
      std::copy_n(logits.data<float>() + query * scores.size(), scores.size(), scores.begin());
      ApplyScoreFunction(ScoreFunction::kSoftmax, scores);
      const int64_t best = BestClass(std::span(scores).first(labels_.size()));
      if (!(scores[best] > options.threshold)) continue;
      // The centre and the size, relative to the image.
      const float* box = boxes.data<float>() + 4 * query;
      json.BeginObject().Key("label").String(labels_[best]).Key("score").Float(scores[best]);
      json.Key("box").BeginObject();
      json.Key("xmin").Int(WholePixels(box[0] - box[2] / 2, item.width));
      json.Key("ymin").Int(WholePixels(box[1] - box[3] / 2, item.height));
      json.Key("xmax").Int(WholePixels(box[0] + box[2] / 2, item.width));
      json.Key("ymax").Int(WholePixels(box[1] + box[3] / 2, item.height));
      json.EndObject().EndObject();
      RETURN_IF_ERROR(json.Count());
    }
    ASSIGN_OR_RETURN(Tensor objects, Tensor::Scalar(json.EndArray().text()));
    return std::vector{std::move(objects)};
  }

 private:
  const std::vector<std::string> labels_;
};

// Later detectors have no class for "no object", and score each class with a sigmoid.
absl::Status CheckHasBackgroundClass(const JsonValue& config, const ValueSpec* logits) {
  const JsonValue* labels = config.Find("id2label");
  if (logits == nullptr || labels == nullptr || labels->As<JsonValue::Object>() == nullptr ||
      LastDimension(*logits) != std::ssize(*labels->As<JsonValue::Object>())) {
    return absl::OkStatus();
  }
  return Unsupported(
      "only detectors with a last class for \"no object\" are supported, such as DETR and YOLOS");
}

}  // namespace

void AddDetectionHead(TaskFolder& folder, Task& task) {
  const ValueSpec* boxes = folder.Output("pred_boxes");
  folder.BlameGraph(boxes == nullptr ? Invalid("detection needs the output \"pred_boxes\"")
                                     : CheckFloatOutput(*boxes, 3, 3));
  folder.Read(kModelConfigFile, [&](const JsonValue& config) {
    return CheckHasBackgroundClass(config, LogitsOutput(folder));
  });
  if (!folder.ok()) return;
  AddLogits(folder, /*rank=*/3, /*unnamed_classes=*/1, task);
  task.graph_outputs.push_back(boxes->name);
  task.info.outputs = {
      {.name = std::string(kObjectsOutput), .dtype = DType::kString, .dims = {kUnknown}}};
  task.head = std::make_unique<DetectionHead>(task.info.labels);
}

}  // namespace onnxd
