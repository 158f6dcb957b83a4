#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "engine/tensor/value.h"

namespace onnxd {

// What is known about a value before it is computed. At load that is its type, usually its rank,
// and some of its sizes. In a plan it is the whole shape, unless that depends on data.
struct ValueInfo {
  static ValueInfo Of(DType dtype, Dims shape);
  static ValueInfo Unranked(DType dtype, ValueKind kind = ValueKind::kTensor);
  // The type and shape of `value`, and a tensor's content too.
  static ValueInfo Holding(const Value& value);

  ValueKind kind = ValueKind::kTensor;
  bool optional = false;
  DType dtype = DType::kUndefined;
  // For a sequence, these describe every item.
  bool has_rank = false;
  Shape shape;

  // The content, if it is known: a constant at load, shape arithmetic in a plan, and any input of
  // a node that is inferred during the run.
  Tensor constant;
  // For a short integer or bool tensor that is only partly known, such as the Shape of a value with
  // a dynamic batch size: its elements. See Sizes().
  struct Element {
    int64_t value;  // If not `known`: a symbol, or kUnknown.
    bool known;
  };
  using Elements = absl::InlinedVector<Element, 4>;
  std::optional<Elements> elements;

  int rank() const { return static_cast<int>(shape.size()); }
  // A negative axis counts from the back.
  int64_t dim(int axis) const { return shape[axis < 0 ? axis + rank() : axis]; }
  int64_t size() const { return has_rank ? ElementCount(shape) : kUnknown; }

  bool is_tensor() const { return kind == ValueKind::kTensor && !optional; }
  // A tensor whose whole shape is known.
  bool is_static() const { return is_tensor() && has_rank && IsKnown(shape); }

  // The elements of an integer or bool tensor of at most kMaxSizes elements, each a number (which
  // may be negative, as in a Reshape target), a symbol, or unknown. Returns nullopt if even their
  // count is unknown.
  std::optional<Elements> Sizes() const;
  static constexpr int64_t kMaxSizes = 64;

  // The type and shape alone.
  ValueInfo WithoutContent() const;

  // "float32[?,3]", "sequence of int64".
  std::string ToString() const;
};

// Merges two infos, keeping only what holds for both: the two branches of an If, or every iteration
// of a Loop. The kinds and element types must agree.
absl::StatusOr<ValueInfo> EitherOf(const ValueInfo& a, const ValueInfo& b);

}  // namespace onnxd
