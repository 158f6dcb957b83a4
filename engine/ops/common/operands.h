// Helpers for data-movement operators: reading their integer operands, checking indices, and
// making kernels of strided copies.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <string_view>

#include "engine/graph/operator_registry.h"
#include "engine/kernels/movement/transpose.h"

namespace onnxd {

// The factory of an operator whose constructor reads the node.
template <typename Op>
OperatorOr FromNode(NodeReader& node) {
  return std::make_shared<Op>(node);
}

// The types that hold one real number, bool among them.
inline constexpr DTypeSet kRealTypes = [] {
  DTypeSet types;
  for (int number = 1; number < kDTypeCount; ++number) {
    const auto type = static_cast<DType>(number);
    if (type != DType::kString && type != DType::kComplex64 && type != DType::kComplex128)
      types.Add(type);
  }
  return types;
}();

using SizeElement = ValueInfo::Element;
using SizeElements = ValueInfo::Elements;

inline SizeElement ElementOfSize(int64_t size) { return {size, IsKnown(size)}; }
inline bool Equals(SizeElement element, int64_t number) {
  return element.known && element.value == number;
}

// The elements of a short integer tensor, or nullopt if shape inference does not track them.
std::optional<SizeElements> CarriedSizes(const ValueInfo& info);

// A list of integers that older opsets give as an attribute, and newer ones as an input.
class IntList {
 public:
  // Reads the list from input `input`. `name` is for error messages, and must be a literal.
  IntList(std::string_view name, int input) : name_(name), input_(input) {}
  // The attribute `name` if `is_attribute`, or else the input.
  IntList(NodeReader& node, std::string_view name, bool is_attribute, int input);

  bool given(const NodeInfo& node) const {
    return attribute_.has_value() || (input_ >= 0 && node.has_input(input_));
  }

  // Returns nullopt while the length is unknown. A list that is not given is empty.
  std::optional<SizeElements> Elements(const NodeInfo& node) const;
  // Returns nullopt until every number is known.
  std::optional<Shape> Numbers(const NodeInfo& node) const;
  // The list as dimensions, which may be symbolic. Refuses negative numbers.
  absl::StatusOr<std::optional<Shape>> Sizes(const NodeInfo& node) const;

  // Refuses an input that is not a list, or is longer than `most`.
  absl::Status Check(const NodeInfo& node, int64_t most = 2 * ValueInfo::kMaxSizes) const;

 private:
  std::string_view name_;
  int input_ = -1;
  std::optional<Shape> attribute_;
};

// Normalizes negative axes, and rejects duplicates.
absl::StatusOr<Shape> ResolveAxes(Dims axes, int64_t rank);
// 0, 1, ..., rank - 1.
Shape AllAxes(int64_t rank);

// Refuses an input that is present and is known not to hold exactly one element.
absl::Status CheckOneElement(const NodeInfo& node, int input, std::string_view name);
// Refuses an input whose rank is outside [least, most].
absl::Status CheckRank(const ValueInfo& info, std::string_view name, int least,
                       int most = std::numeric_limits<int>::max());

// An error that names the index, its position among the indices, and the range that the axis
// allows.
absl::Status IndexOutOfRange(int64_t index, int64_t position, int64_t axis, int64_t size);

// Writes int32 or int64 indices to `to` as int64, with negative indices normalized. Successive
// indices cycle through `sizes`, whose first entry is for axis `first_axis`.
absl::Status ResolveIndices(const Tensor& indices, Dims sizes, int first_axis, int64_t* to);

// A tensor's size does not count the characters of its strings. This refuses to make `count`
// elements from those of `source` if their characters might exceed the memory budget.
absl::Status CheckCopiesFit(const Tensor& source, int64_t count);
// CheckCopiesFit in two steps, for a source that is known at load. LongestText is 0 for a numeric
// tensor.
int64_t LongestText(const Tensor& source);
absl::Status CheckTextFits(int64_t longest, int64_t count);

// A copy converted to `type`, one of kRealTypes.
absl::StatusOr<Tensor> Converted(const Tensor& tensor, DType type);

// Copies from input 0, starting at its element `first`, into output 0; the output is a view where
// possible.
Kernel CopyKernel(simd::StridedCopy copy, int64_t first = 0);

// The batch axis of input 0, provided that it is not `axis` and no other input has a batch axis;
// otherwise nullopt.
std::optional<int> BatchAxisOtherThan(const BatchContext& ctx, int64_t axis);

}  // namespace onnxd
