// NonMaxSuppression.
#include <algorithm>
#include <cmath>

#include "engine/base/work_meter.h"
#include "engine/ops/common/operands.h"

namespace onnxd {
namespace {

struct Box {
  float left, top, right, bottom;

  float area() const { return (right - left) * (bottom - top); }

  // Whether the intersection over union (IoU) exceeds `threshold`.
  bool Overlaps(const Box& other, float threshold) const {
    const float width = std::min(right, other.right) - std::max(left, other.left);
    const float height = std::min(bottom, other.bottom) - std::max(top, other.top);
    if (width <= 0 || height <= 0) return false;
    return width * height / (area() + other.area() - width * height) > threshold;
  }
};

class NonMaxSuppression final : public Operator {
 public:
  explicit NonMaxSuppression(NodeReader& node) : centered_(node.Bool("center_point_box", false)) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return DType::kInt64;
  }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& boxes = ctx.input(0);
    const ValueInfo& scores = ctx.input(1);
    if (boxes.rank() != 3 || scores.rank() != 3 || SurelyDiffer(boxes.dim(2), 4) ||
        SurelyDiffer(boxes.dim(0), scores.dim(0)) || SurelyDiffer(boxes.dim(1), scores.dim(2))) {
      return Invalid(
          "boxes and scores must be [batch,boxes,4] and [batch,classes,boxes], but are %s and %s",
          ShapeString(boxes.shape), ShapeString(scores.shape));
    }
    RETURN_IF_ERROR(CheckOneElement(ctx, kMaxBoxes, "max_output_boxes_per_class"));
    RETURN_IF_ERROR(CheckOneElement(ctx, kIouThreshold, "iou_threshold"));
    RETURN_IF_ERROR(CheckOneElement(ctx, kScoreThreshold, "score_threshold"));
    if (const Tensor* threshold = ctx.constant(kIouThreshold))
      RETURN_IF_ERROR(CheckIouThreshold(threshold->DoubleAt(0)));
    ctx.set_output_shape(0, Shape{ctx.input(1).size() == 0 ? 0 : kUnknown, 3});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    constexpr int64_t kWord = sizeof(int64_t);
    const int64_t bytes =
        ctx.input(1).size() * kWord + ctx.input(0).dim(1) * (kWord + int64_t{sizeof(Box)});
    Kernel kernel = [this](RunContext& run) { return Run(run); };
    kernel.scratch_bytes = bytes;
    return kernel;
  }

 private:
  static constexpr int kMaxBoxes = 2;
  static constexpr int kIouThreshold = 3;
  static constexpr int kScoreThreshold = 4;

  static absl::Status CheckIouThreshold(double threshold) {
    if (threshold >= 0 && threshold <= 1) return absl::OkStatus();
    return Invalid("iou_threshold must be from 0 to 1, but is %g", threshold);
  }

  Box ReadBox(const float* v) const {
    if (centered_) return {v[0] - v[2] / 2, v[1] - v[3] / 2, v[0] + v[2] / 2, v[1] + v[3] / 2};
    return {std::min(v[1], v[3]), std::min(v[0], v[2]), std::max(v[1], v[3]), std::max(v[0], v[2])};
  }

  absl::Status Run(RunContext& run) const {
    const Tensor& scores = run.input_tensor(1);
    const int64_t classes = scores.dim(1);
    const int64_t boxes = scores.dim(2);
    const int64_t max_boxes = run.has_input(kMaxBoxes) ? *run.input<int64_t>(kMaxBoxes) : 0;
    const float threshold = run.has_input(kIouThreshold) ? *run.input<float>(kIouThreshold) : 0;
    const float* min_score = run.input<float>(kScoreThreshold);
    RETURN_IF_ERROR(CheckIouThreshold(threshold));
    const auto* score = scores.data<float>();
    const auto worse = [=](int64_t a, int64_t b) {
      return score[a] != score[b] ? score[a] < score[b] : a > b;
    };
    // Offsets into the scores: the current class's candidates, and the boxes chosen so far.
    auto* candidates = run.scratch<int64_t>();
    int64_t* chosen = candidates + boxes;
    auto* class_boxes = reinterpret_cast<Box*>(chosen + scores.size());
    int64_t total = 0;
    WorkMeter meter(run.parallel());
    for (int64_t batch_class = 0; batch_class < scores.dim(0) * classes; ++batch_class) {
      if (meter.ShouldStop(4 * boxes)) return run.CheckInterrupt();
      int64_t* end = candidates;
      for (int64_t i = batch_class * boxes; i < (batch_class + 1) * boxes; ++i) {
        if (min_score != nullptr ? score[i] > *min_score : !std::isnan(score[i])) *end++ = i;
      }
      // A heap is cheaper than a sort, since usually only the best few candidates are examined.
      std::make_heap(candidates, end, worse);
      for (int64_t count = 0; candidates != end && count < max_boxes;) {
        if (meter.ShouldStop(count + 1)) return run.CheckInterrupt();
        std::pop_heap(candidates, end--, worse);
        const Box box =
            ReadBox(run.input<float>(0) + (batch_class / classes * boxes + *end % boxes) * 4);
        if (std::any_of(class_boxes, class_boxes + count,
                        [&](const Box& b) { return box.Overlaps(b, threshold); }))
          continue;
        class_boxes[count++] = box;
        chosen[total++] = *end;
      }
    }
    ASSIGN_OR_RETURN(Tensor* const output, run.AllocateOutput(0, DType::kInt64, Shape{total, 3}));
    auto* to = output->mutable_data<int64_t>();
    for (const int64_t offset : Dims(chosen, total)) {
      *to++ = offset / boxes / classes;
      *to++ = offset / boxes % classes;
      *to++ = offset % boxes;
    }
    return absl::OkStatus();
  }

  bool centered_;
};

}  // namespace

void RegisterNmsOps(OperatorRegistry& ops) {
  ops.Add({.name = "NonMaxSuppression", .versions = {10, 11}, .make = FromNode<NonMaxSuppression>});
}

}  // namespace onnxd
