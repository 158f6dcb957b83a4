// Operators that choose elements by their values: TopK, Unique, NonZero and NonMaxSuppression.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "engine/base/memory.h"
#include "engine/kernels/convert.h"
#include "engine/ops/movement/indexing.h"

namespace onnxd {
namespace {

constexpr int64_t kGrain = 8192;
constexpr int64_t kWord = sizeof(int64_t);

template <typename Float, typename Bits>
Bits FloatKey(Bits bits) {
  constexpr Bits kLargest = std::numeric_limits<Bits>::max();
  constexpr auto kInfinity = std::bit_cast<Bits>(std::numeric_limits<Float>::infinity());
  const Bits magnitude = bits & kLargest;
  return magnitude > kInfinity ? kLargest : bits < 0 ? -magnitude : magnitude;
}

// Writes integers that sort as the numbers do, so that one sort serves every type. NaN is largest.
void NumberKeys(DType type, const std::byte* numbers, int64_t count, int64_t* keys) {
  constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
  if (type == DType::kFloat32) {
    const auto* bits = reinterpret_cast<const int32_t*>(numbers);
    for (int64_t i = 0; i < count; ++i) keys[i] = FloatKey<float>(bits[i]);
    return;
  }
  if (!IsFloat(type)) {
    simd::Convert(type, numbers, count, DType::kInt64, keys);
    for (int64_t i = 0; type == DType::kUint64 && i < count; ++i) keys[i] ^= ~kLargest;
    return;
  }

  simd::Convert(type, numbers, count, DType::kFloat64, keys);
  for (int64_t i = 0; i < count; ++i) keys[i] = FloatKey<double>(keys[i]);
}

struct Candidate {
  int64_t key;
  int64_t index;

  // Of equal values, the first comes first.
  bool operator<(const Candidate& other) const {
    return key != other.key ? key < other.key : index < other.index;
  }
};

// Writes the `count` smallest of `size` keys, each XORed with `flip`, in order. There must be room
// for `size` candidates.
void FindSmallest(const int64_t* keys, int64_t stride, int64_t size, int64_t flip, int64_t count,
                  Candidate* best) {
  const auto keep_best = [&](int64_t held) {
    std::nth_element(best, best + count - 1, best + held);
  };
  int64_t held = 0;
  int64_t bar = std::numeric_limits<int64_t>::max();
  // Most keys fail against the last that would be kept so far, at the cost of one comparison.
  for (int64_t i = 0; i < size; ++i) {
    const int64_t key = keys[i * stride] ^ flip;
    if (key > bar) continue;
    best[held++] = {key, i};
    if (held < 2 * count + 16) continue;
    keep_best(std::exchange(held, count));
    bar = best[count - 1].key;
  }
  if (count <= 4) return std::partial_sort(best, best + count, best + held);
  keep_best(held);
  std::sort(best, best + count);
}

class TopK final : public Operator {
 public:
  explicit TopK(NodeReader& node)
      : axis_(node.Int("axis", -1)), largest_(node.Bool("largest", true)) {
    if (node.version() < 10) count_ = node.Int("k");
    // Sorted results serve either way.
    node.Ignore("sorted");
  }

  DType OutputType(const NodeInfo& node, int output) const override {
    return output == 0 ? node.input(0).dtype : DType::kInt64;
  }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = ctx.input(0).shape;
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_, std::ssize(shape)));
    RETURN_IF_ERROR(CheckOneElement(ctx, 1, "K"));
    const std::optional<int64_t> count = ctx.constant(1) ? ctx.constant(1)->IntAt(0) : count_;
    if (count && *count < 0) return Invalid("K must not be negative, but is %d", *count);
    if (IsKnown(shape[axis]) && count > shape[axis]) {
      return Invalid("K may be %d at most, the size of axis %d, but is %d", shape[axis], axis,
                     *count);
    }
    shape[axis] = count.value_or(kUnknown);
    ctx.set_output_shape(0, shape);
    ctx.set_output_shape(1, shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int axis = *ResolveAxis(axis_, ctx.input(0).rank());
    const AxisSplit split = SplitAt(ctx.input(0).shape, axis);
    const int64_t count = ctx.output(ctx.has_output(0) ? 0 : 1).dim(axis);
    const int64_t words = split.size * (split.inner + 2);
    Kernel kernel = [this, split, count, words](RunContext& run) {
      const auto choose = [&](int64_t begin, int64_t end, int worker) {
        for (int64_t outer = begin; outer < end; ++outer) {
          Choose(run, split, count, outer, run.scratch<int64_t>() + worker * words);
        }
      };
      run.parallel().ForRanges(split.outer, CeilDiv(kGrain, words), choose);
      return absl::OkStatus();
    };
    return std::move(kernel).WithScratch(ctx.workers() * words * kWord);
  }

  std::optional<int> RowAxis(const RowContext& ctx, int /*output*/) const override {
    return RowsBeside(ctx, axis_);
  }

 private:
  void Choose(RunContext& run, AxisSplit split, int64_t count, int64_t outer, int64_t* keys) const {
    const DType type = run.input_tensor(0).dtype();
    const int64_t width = ElementSize(type);
    const int64_t slab = split.size * split.inner;
    const std::byte* values = run.input<std::byte>(0) + outer * slab * width;
    NumberKeys(type, values, slab, keys);
    auto* best = reinterpret_cast<Candidate*>(keys + slab);
    for (int64_t inner = 0; inner < split.inner; ++inner) {
      FindSmallest(keys + inner, split.inner, split.size, largest_ ? -1 : 0, count, best);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = (outer * count + i) * split.inner + inner;
        if (run.has_output(0)) {
          const int64_t source = best[i].index * split.inner + inner;
          CopyElements(type, values + source * width, 1, run.output<std::byte>(0) + at * width);
        }
        if (run.has_output(1)) run.output<int64_t>(1)[at] = best[i].index;
      }
    }
  }

  int64_t axis_;
  bool largest_;
  // Until opset 10 it is an attribute.
  std::optional<int64_t> count_;
};

class Unique final : public Operator {
 public:
  explicit Unique(NodeReader& node) : sorted_(node.Bool("sorted", true)) {
    if (node.Has("axis")) axis_ = node.Int("axis");
  }

  DType OutputType(const NodeInfo& node, int output) const override {
    return output == 0 ? node.input(0).dtype : DType::kInt64;
  }

  absl::Status Infer(InferContext& ctx) const override {
    Shape shape = Viewed(ctx.input(0).shape);
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(axis_.value_or(0), std::ssize(shape)));
    ctx.set_output_shape(kInverse, Shape{std::exchange(shape[axis], kUnknown)});
    ctx.set_output_shape(0, shape);
    ctx.set_output_shape(kFirsts, Shape{kUnknown});
    ctx.set_output_shape(kCounts, Shape{kUnknown});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const Shape shape = Viewed(ctx.input(0).shape);
    const int axis = *ResolveAxis(axis_.value_or(0), std::ssize(shape));
    Kernel kernel = [this, shape, axis](RunContext& run) { return Run(shape, axis, run); };
    return std::move(kernel).WithScratch((ctx.input(0).size() + 4 * shape[axis]) * kWord);
  }

 private:
  static constexpr int kFirsts = 1;
  static constexpr int kInverse = 2;
  static constexpr int kCounts = 3;

  Shape Viewed(const Shape& shape) const { return axis_ ? shape : Shape{ElementCount(shape)}; }

  // Negative, zero or positive, as slice `a` sorts before, with or after slice `b`.
  static int Compare(const Tensor& input, const int64_t* keys, AxisSplit split, int64_t a,
                     int64_t b) {
    for (int64_t start = 0; start < input.size(); start += split.size * split.inner) {
      for (int64_t i = start; i < start + split.inner; ++i) {
        const int64_t x = i + a * split.inner;
        const int64_t y = i + b * split.inner;
        const auto order = input.dtype() == DType::kString
                               ? input.data<std::string>()[x] <=> input.data<std::string>()[y]
                               : keys[x] <=> keys[y];
        if (order != 0) return order < 0 ? -1 : 1;
      }
    }
    return 0;
  }

  absl::Status Run(Shape shape, int axis, RunContext& run) const {
    const Tensor& input = run.input_tensor(0);
    const AxisSplit split = SplitAt(shape, axis);
    auto* keys = run.scratch<int64_t>();
    int64_t* order = keys + input.size();
    int64_t* first_of = order + split.size;
    int64_t* firsts = first_of + split.size;
    int64_t* counts = firsts + split.size;
    if (input.dtype() != DType::kString)
      NumberKeys(input.dtype(), input.data(), input.size(), keys);
    std::iota(order, order + split.size, 0);
    std::sort(order, order + split.size, [&](int64_t a, int64_t b) {
      const int sign = Compare(input, keys, split, a, b);
      return sign != 0 ? sign < 0 : a < b;
    });
    int64_t found = 0;
    for (int64_t i = 0; i < split.size; ++i) {
      if (i == 0 || Compare(input, keys, split, order[i - 1], order[i]) != 0)
        firsts[found++] = order[i];
      first_of[order[i]] = firsts[found - 1];
    }
    if (!sorted_) std::sort(firsts, firsts + found);

    int64_t* rank_of_first = order;
    for (int64_t i = 0; i < found; ++i) rank_of_first[firsts[i]] = i;
    std::fill_n(counts, found, 0);
    int64_t* inverse = first_of;
    for (int64_t i = 0; i < split.size; ++i) ++counts[inverse[i] = rank_of_first[first_of[i]]];

    const auto list = [](const int64_t* numbers, int64_t count) {
      return Tensor::Borrow(DType::kInt64, Shape{count}, numbers);
    };
    RETURN_IF_ERROR(run.SetOutput(kFirsts, list(firsts, found)));
    RETURN_IF_ERROR(run.SetOutput(kInverse, list(inverse, split.size)));
    RETURN_IF_ERROR(run.SetOutput(kCounts, list(counts, found)));
    if (!run.has_output(0)) return absl::OkStatus();
    shape[axis] = found;
    ASSIGN_OR_RETURN(Tensor* const values, run.AllocateOutput(0, input.dtype(), shape));
    return TakeAlongAxis(input, split, Dims(firsts, found), *values, run.parallel());
  }

  std::optional<int64_t> axis_;
  bool sorted_;
};

class NonZero final : public Operator {
 public:
  explicit NonZero(NodeReader& /*node*/) {}

  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const override {
    return DType::kInt64;
  }
  bool InfersWithoutRanks() const override { return true; }

  absl::Status Infer(InferContext& ctx) const override {
    const ValueInfo& input = ctx.input(0);
    ctx.set_output_shape(0, Shape{input.has_rank ? input.rank() : kUnknown, kUnknown});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    return Kernel(Run).WithScratch(ctx.input(0).size());
  }

 private:
  static absl::Status Run(RunContext& run) {
    const Tensor& input = run.input_tensor(0);
    bool* flags = run.scratch<bool>();
    if (input.dtype() == DType::kString) {
      std::ranges::transform(input.values<std::string>(), flags,
                             [](const std::string& text) { return !text.empty(); });
    } else {
      simd::Convert(input.dtype(), input.data(), input.size(), DType::kBool, flags);
    }
    const int64_t count = std::count(flags, flags + input.size(), true);
    ASSIGN_OR_RETURN(Tensor* const output,
                     run.AllocateOutput(0, DType::kInt64, Shape{input.rank(), count}));
    Shape position(input.rank());
    for (int64_t i = 0, found = 0; found < count; ++i) {
      for (int axis = 0; flags[i] && axis < input.rank(); ++axis) {
        output->mutable_data<int64_t>()[axis * count + found] = position[axis];
      }
      found += flags[i] ? 1 : 0;
      for (int axis = input.rank() - 1; axis >= 0 && ++position[axis] == input.dim(axis); --axis) {
        position[axis] = 0;
      }
    }
    return absl::OkStatus();
  }
};

struct Box {
  float left, top, right, bottom;

  float area() const { return (right - left) * (bottom - top); }

  // Whether the intersection is more than `share` of the union.
  bool Overlaps(const Box& other, float share) const {
    const float width = std::min(right, other.right) - std::max(left, other.left);
    const float height = std::min(bottom, other.bottom) - std::max(top, other.top);
    if (width <= 0 || height <= 0) return false;
    return width * height / (area() + other.area() - width * height) > share;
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
    RETURN_IF_ERROR(CheckOneElement(ctx, kMostKept, "max_output_boxes_per_class"));
    RETURN_IF_ERROR(CheckOneElement(ctx, kOverlap, "iou_threshold"));
    RETURN_IF_ERROR(CheckOneElement(ctx, kLeastScore, "score_threshold"));
    if (const Tensor* share = ctx.constant(kOverlap))
      RETURN_IF_ERROR(CheckShare(share->DoubleAt(0)));
    ctx.set_output_shape(0, Shape{ctx.input(1).size() == 0 ? 0 : kUnknown, 3});
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    const int64_t bytes =
        ctx.input(1).size() * kWord + ctx.input(0).dim(1) * (kWord + int64_t{sizeof(Box)});
    Kernel kernel = [this](RunContext& run) { return Run(run); };
    kernel.scratch_bytes = bytes;
    return kernel;
  }

 private:
  static constexpr int kMostKept = 2;
  static constexpr int kOverlap = 3;
  static constexpr int kLeastScore = 4;

  static absl::Status CheckShare(double share) {
    if (share >= 0 && share <= 1) return absl::OkStatus();
    return Invalid("iou_threshold must be from 0 to 1, but is %g", share);
  }

  Box ReadBox(const float* v) const {
    if (centered_) return {v[0] - v[2] / 2, v[1] - v[3] / 2, v[0] + v[2] / 2, v[1] + v[3] / 2};
    return {std::min(v[1], v[3]), std::min(v[0], v[2]), std::max(v[1], v[3]), std::max(v[0], v[2])};
  }

  absl::Status Run(RunContext& run) const {
    const Tensor& scores = run.input_tensor(1);
    const int64_t classes = scores.dim(1);
    const int64_t boxes = scores.dim(2);
    const int64_t most = run.has_input(kMostKept) ? *run.input<int64_t>(kMostKept) : 0;
    const float share = run.has_input(kOverlap) ? *run.input<float>(kOverlap) : 0;
    const float* least = run.input<float>(kLeastScore);
    RETURN_IF_ERROR(CheckShare(share));
    const auto* score = scores.data<float>();
    const auto worse = [=](int64_t a, int64_t b) {
      return score[a] != score[b] ? score[a] < score[b] : a > b;
    };
    // Offsets into the scores: those that wait in the present class, and those chosen so far.
    auto* waiting = run.scratch<int64_t>();
    int64_t* chosen = waiting + boxes;
    auto* kept = reinterpret_cast<Box*>(chosen + scores.size());
    int64_t total = 0;
    for (int64_t line = 0; line < scores.dim(0) * classes; ++line) {
      int64_t* end = waiting;
      for (int64_t i = line * boxes; i < (line + 1) * boxes; ++i) {
        if (least != nullptr ? score[i] > *least : !std::isnan(score[i])) *end++ = i;
      }
      // A heap, since few of the candidates are usually looked at.
      std::make_heap(waiting, end, worse);
      for (int64_t count = 0; waiting != end && count < most;) {
        if ((end - waiting) % 1024 == 0) RETURN_IF_ERROR(run.CheckInterrupt());
        std::pop_heap(waiting, end--, worse);
        const Box box = ReadBox(run.input<float>(0) + (line / classes * boxes + *end % boxes) * 4);
        if (std::any_of(kept, kept + count, [&](const Box& b) { return box.Overlaps(b, share); }))
          continue;
        kept[count++] = box;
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

void RegisterSelectionFamily(OperatorRegistry& ops) {
  constexpr DTypeSet kOrdered = kRealTypes | DTypeSet{DType::kString};
  ops.Add({.name = "TopK", .versions = {1, 10, 11, 24}, .make = FromNode<TopK>});
  ops.Add({.name = "Unique", .versions = {11}, .types = kOrdered, .make = FromNode<Unique>});
  ops.Add({.name = "NonZero", .versions = {9, 13}, .types = kOrdered, .make = FromNode<NonZero>});
  ops.Add({.name = "NonMaxSuppression", .versions = {10, 11}, .make = FromNode<NonMaxSuppression>});
}

}  // namespace onnxd
