// Operators that read or change a shape and leave the elements where they are.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "engine/ops/common/operands.h"
#include "engine/ops/movement/filling.h"

namespace onnxd {
namespace {

// The quotient of the products of two lists of dimensions, with common symbols cancelled.
class Quotient {
 public:
  Quotient(Dims dividend, Dims divisor) {
    for (const int64_t size : dividend) {
      if (IsKnown(size)) {
        above_ = MultiplySizes(above_, size);
      } else {
        symbols_above_.push_back(size);
      }
    }
    for (const int64_t size : divisor) {
      const auto same = std::ranges::find(symbols_above_, size);
      if (IsKnown(size)) {
        below_ = MultiplySizes(below_, size);
      } else if (size != kUnknown && same != symbols_above_.end()) {
        symbols_above_.erase(same);
      } else {
        has_symbols_below_ = true;
      }
    }
  }

  bool is_whole() const { return !has_symbols_below_ && below_ != 0 && above_ % below_ == 0; }

  // As a size: a number, one symbol, or kUnknown.
  int64_t size() const {
    return is_whole() ? MultiplySizes(above_ / below_, ElementCount(symbols_above_)) : kUnknown;
  }

 private:
  int64_t above_ = 1;
  int64_t below_ = 1;
  Shape symbols_above_;
  bool has_symbols_below_ = false;
};

// The result depends only on the shape, so Infer computes it and no kernel runs.
class ShapeReader : public Operator {
 public:
  DType OutputType(const NodeInfo& /*node*/, int /*output*/) const final { return DType::kInt64; }
  bool InfersWithoutRanks() const final { return true; }

  absl::Status Infer(InferContext& ctx) const final {
    if (!ctx.input(0).has_rank) {
      ctx.set_output_shape(0, OutputShape(kUnknown));
      return absl::OkStatus();
    }
    SizeElements elements;
    for (const int64_t size : Read(ctx.input(0).shape)) elements.push_back(ElementOfSize(size));
    ctx.set_output_shape(0, OutputShape(std::ssize(elements)));
    return ctx.set_output_sizes(0, elements);
  }

  Kernel Prepare(const PrepareContext& ctx) const final {
    return [sizes = Read(ctx.input(0).shape)](RunContext& run) {
      std::ranges::copy(sizes, run.output<int64_t>(0));
      return absl::OkStatus();
    };
  }

 private:
  virtual Shape Read(Dims shape) const = 0;
  virtual Shape OutputShape(int64_t count) const = 0;
};

class ShapeOf final : public ShapeReader {
 public:
  explicit ShapeOf(NodeReader& node)
      : start_(node.Int("start", 0)), end_(node.Int("end", kMaxElements)) {}

 private:
  Shape Read(Dims shape) const override {
    const int64_t rank = std::ssize(shape);
    const auto clamp = [&](int64_t at) {
      return std::clamp<int64_t>(at < 0 ? at + rank : at, 0, rank);
    };
    return Shape(shape.begin() + clamp(start_),
                 shape.begin() + std::max(clamp(start_), clamp(end_)));
  }
  Shape OutputShape(int64_t count) const override { return {count}; }

  int64_t start_;
  int64_t end_;
};

class SizeOf final : public ShapeReader {
 public:
  explicit SizeOf(NodeReader& /*node*/) {}

 private:
  Shape Read(Dims shape) const override { return {ElementCount(shape)}; }
  Shape OutputShape(int64_t /*count*/) const override { return {}; }
};

// The output is the input's elements, in their order, in another shape.
class Reshaping : public Operator {
 public:
  absl::Status Infer(InferContext& ctx) const final {
    ASSIGN_OR_RETURN(const std::optional<Shape> shape, OutputShape(ctx));
    if (!shape) return absl::OkStatus();
    ctx.set_output_shape(0, *shape);
    const std::optional<SizeElements> sizes = CarriedSizes(ctx.input(0));
    return sizes ? ctx.set_output_sizes(0, *sizes) : absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& /*ctx*/) const final { return Kernel::View(); }

  // The batch lands on the first dynamic axis that has as many elements before it as the input's
  // batch axis had, provided that a sample fills a whole number of its positions.
  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const final {
    const std::optional<int> batch_axis = ctx.SoleBatchAxis(0);
    if (!batch_axis) return std::nullopt;
    const Dims from = ctx.input(0).shape;
    const Dims to = ctx.output(0).shape;
    for (int axis = 0; axis < std::ssize(to); ++axis) {
      if (IsKnown(to[axis]) || Quotient(from.first(*batch_axis), to.first(axis)).size() != 1)
        continue;
      const bool whole = to[axis] == ctx.batch_symbol() || to[axis] == from[*batch_axis] ||
                         Quotient(from.subspan(*batch_axis + 1), to.subspan(axis + 1)).is_whole();
      return whole ? std::optional(axis) : std::nullopt;
    }
    return std::nullopt;
  }

 private:
  // Returns nullopt while even the rank is unknown.
  virtual absl::StatusOr<std::optional<Shape>> OutputShape(const NodeInfo& node) const = 0;
};

class Reshape final : public Reshaping {
 public:
  explicit Reshape(NodeReader& node)
      : target_(node, "shape", node.version() < 5, 1), allow_zero_(node.Bool("allowzero", false)) {}

  bool InfersWithoutRanks() const override { return true; }
  std::optional<int> ShapeOperand() const override { return 1; }

 private:
  absl::StatusOr<std::optional<Shape>> OutputShape(const NodeInfo& node) const override {
    RETURN_IF_ERROR(target_.Check(node));
    const std::optional<SizeElements> target = target_.Elements(node);
    if (!target) return std::nullopt;
    const ValueInfo& input = node.input(0);
    Shape shape;
    std::optional<size_t> free_axis;
    for (const SizeElement& element : *target) {
      const int axis = static_cast<int>(shape.size());
      if (Equals(element, -1)) {
        if (free_axis) return Refusal(input, *target, "only one size may be -1");
        free_axis = axis;
        shape.push_back(1);
      } else if (Equals(element, 0) && !allow_zero_) {
        if (input.has_rank && axis >= input.rank()) {
          return Refusal(input, *target, "a 0 copies an axis that the input does not have");
        }
        shape.push_back(input.has_rank ? input.dim(axis) : kUnknown);
      } else if (element.known && element.value < 0) {
        return Refusal(input, *target, "no size may be below -1");
      } else {
        shape.push_back(element.value);
      }
    }
    if (free_axis) {
      const bool known = IsKnown(input.size()) && IsKnown(shape);
      shape[*free_axis] = input.has_rank ? FreeSize(input.shape, shape) : kUnknown;
      if (known && !IsKnown(shape[*free_axis])) {
        return Refusal(input, *target, "no one size in place of -1 gives as many elements");
      }
    } else if (SurelyDiffer(input.size(), ElementCount(shape))) {
      return Refusal(input, *target,
                     absl::StrCat("it has ", input.size(), " elements, not ", ElementCount(shape)));
    }
    return shape;
  }

  // With an empty batch, any size would fit. Use the size that a non-empty batch would get: the
  // quotient that remains once the zeros cancel.
  int64_t FreeSize(Dims from, Dims others) const {
    if (ElementCount(others) != 0 || allow_zero_) return Quotient(from, others).size();
    if (!IsKnown(from) || !IsKnown(others) || ElementCount(from) != 0) return kUnknown;
    Shape dividend(from.begin(), from.end());
    Shape divisor(others.begin(), others.end());
    std::ranges::replace(dividend, 0, 1);
    std::ranges::replace(divisor, 0, 1);
    return Quotient(dividend, divisor).size();
  }

  static absl::Status Refusal(const ValueInfo& input, const SizeElements& target,
                              std::string_view reason) {
    const auto append = [](std::string* text, const SizeElement& element) {
      absl::StrAppend(text, element.known ? absl::StrCat(element.value) : "?");
    };
    return Invalid("%s cannot take the shape [%s]: %s", input.ToString(),
                   absl::StrJoin(target, ",", append), reason);
  }

  IntList target_;
  bool allow_zero_;
};

class Flatten final : public Reshaping {
 public:
  explicit Flatten(NodeReader& node) : axis_(node.Int("axis", 1)) {}

  bool InfersWithoutRanks() const override { return true; }

 private:
  absl::StatusOr<std::optional<Shape>> OutputShape(const NodeInfo& node) const override {
    if (!node.input(0).has_rank) return Shape{kUnknown, kUnknown};
    const Dims shape = node.input(0).shape;
    const int64_t rank = std::ssize(shape);
    if (axis_ < -rank || axis_ > rank) {
      return Invalid("axis %d is outside [%d, %d]", axis_, -rank, rank);
    }
    const int64_t axis = axis_ < 0 ? axis_ + rank : axis_;
    return Shape{ElementCount(shape.first(axis)), ElementCount(shape.subspan(axis))};
  }

  int64_t axis_;
};

class Squeeze final : public Reshaping {
 public:
  explicit Squeeze(NodeReader& node) : axes_(node, "axes", node.version() < 13, 1) {}

 private:
  absl::StatusOr<std::optional<Shape>> OutputShape(const NodeInfo& node) const override {
    RETURN_IF_ERROR(axes_.Check(node));
    const ValueInfo& input = node.input(0);
    const std::optional<Shape> axes = axes_.Numbers(node);
    if (!axes || (axes->empty() && !IsKnown(input.shape))) return std::nullopt;
    absl::InlinedVector<bool, 8> listed(input.rank());
    for (const int64_t given : *axes) {
      ASSIGN_OR_RETURN(const int axis, ResolveAxis(given, input.rank()));
      if (SurelyDiffer(input.dim(axis), 1)) {
        return Invalid("axis %d must have size 1 to be removed, but has %d", given,
                       input.dim(axis));
      }
      listed[axis] = true;
    }
    Shape shape;
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (axes->empty() ? input.dim(axis) != 1 : !listed[axis]) shape.push_back(input.dim(axis));
    }
    return shape;
  }

  IntList axes_;
};

class Unsqueeze final : public Reshaping {
 public:
  explicit Unsqueeze(NodeReader& node) : axes_(node, "axes", node.version() < 13, 1) {}

 private:
  absl::StatusOr<std::optional<Shape>> OutputShape(const NodeInfo& node) const override {
    RETURN_IF_ERROR(axes_.Check(node));
    Shape shape = node.input(0).shape;
    const std::optional<Shape> given = axes_.Numbers(node);
    if (!given) {
      const std::optional<SizeElements> unknown = axes_.Elements(node);
      if (!unknown) return std::nullopt;
      return Shape(shape.size() + unknown->size(), kUnknown);
    }
    ASSIGN_OR_RETURN(Shape axes, ResolveAxes(*given, std::ssize(shape) + std::ssize(*given)));
    std::ranges::sort(axes);
    for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
    return shape;
  }

  IntList axes_;
};

// Outside training nothing is dropped.
class Dropout final : public Operator {
 public:
  explicit Dropout(NodeReader& node) : mask_is_bool_(node.version() >= 10) {
    for (const char* name : {"is_test", "ratio", "seed"}) node.Ignore(name);
  }

  DType OutputType(const NodeInfo& node, int output) const override {
    return output == 1 && mask_is_bool_ ? DType::kBool : node.input(0).dtype;
  }

  absl::Status Infer(InferContext& ctx) const override {
    RETURN_IF_ERROR(CheckOneElement(ctx, 1, "ratio"));
    RETURN_IF_ERROR(CheckOneElement(ctx, 2, "training_mode"));
    if (IsSettled(ctx)) RETURN_IF_ERROR(RefuseTraining(ctx.constant(1), ctx.constant(2)));
    ctx.set_output_shape(0, ctx.input(0).shape);
    ctx.set_output_shape(1, ctx.input(0).shape);
    return absl::OkStatus();
  }

  Kernel Prepare(const PrepareContext& ctx) const override {
    if (IsSettled(ctx) && !ctx.has_output(1)) return Kernel::View(Shape(ctx.num_outputs(), 0));
    return [](RunContext& run) {
      const auto optional = [&](int i) {
        return run.has_input(i) ? &run.input_tensor(i) : nullptr;
      };
      RETURN_IF_ERROR(RefuseTraining(optional(1), optional(2)));
      if (run.has_output(1))
        Generate<int64_t>(run.output_tensor(1), run.parallel(), [](int64_t) { return 1; });
      return run.SetOutput(0, run.input_value(0));
    };
  }

  std::optional<int> BatchAxis(const BatchContext& ctx, int /*output*/) const override {
    return ctx.SoleBatchAxis(0);
  }

 private:
  static bool IsSettled(const NodeInfo& node) {
    return !node.has_input(2) || (node.constant(2) && (!node.has_input(1) || node.constant(1)));
  }

  static absl::Status RefuseTraining(const Tensor* ratio, const Tensor* training) {
    if (training == nullptr || training->IntAt(0) == 0) return absl::OkStatus();
    double share = 0.5;
    if (ratio != nullptr) simd::Convert(ratio->dtype(), ratio->data(), 1, DType::kFloat64, &share);
    if (share == 0) return absl::OkStatus();
    return Unsupported(
        "training_mode is true, and training is not supported: export the model for inference");
  }

  bool mask_is_bool_;
};

}  // namespace

void RegisterReshapeOps(OperatorRegistry& ops) {
  ops.Add(
      {.name = "Shape", .versions = {1, 13, 15, 19, 21, 23, 24, 25}, .make = FromNode<ShapeOf>});
  ops.Add({.name = "Size", .versions = {1, 13, 19, 21, 23, 24, 25}, .make = FromNode<SizeOf>});
  ops.Add({.name = "Reshape",
           .versions = {1, 5, 13, 14, 19, 21, 23, 24, 25},
           .make = FromNode<Reshape>});
  ops.Add(
      {.name = "Flatten", .versions = {1, 9, 11, 13, 21, 23, 24, 25}, .make = FromNode<Flatten>});
  ops.Add({.name = "Squeeze", .versions = {1, 11, 13, 21, 23, 24, 25}, .make = FromNode<Squeeze>});
  ops.Add(
      {.name = "Unsqueeze", .versions = {1, 11, 13, 21, 23, 24, 25}, .make = FromNode<Unsqueeze>});
  ops.Add({.name = "Dropout",
           .versions = {1, 6, 7, 10, 12, 13, 22},
           .make = FromNode<Dropout>,
           .note = "Training mode is refused, unless the ratio is 0."});
}

}  // namespace onnxd
