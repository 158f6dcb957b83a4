#include "engine/ops/common/operands.h"

#include <algorithm>
#include <numeric>

#include "engine/base/memory.h"
#include "engine/kernels/elementwise/convert.h"

namespace onnxd {
namespace {

template <typename Index>
absl::Status ResolveIndicesOf(std::span<const Index> indices, Dims sizes, int first_axis,
                              int64_t* to) {
  const int64_t step = std::ssize(sizes);
  for (int64_t axis = 0; axis < step; ++axis) {
    const int64_t size = sizes[axis];
    for (int64_t i = axis; i < std::ssize(indices); i += step) {
      const int64_t index = indices[i];
      if (index < -size || index >= size) return IndexOutOfRange(index, i, first_axis + axis, size);
      to[i] = index < 0 ? index + size : index;
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<SizeElements> CarriedSizes(const ValueInfo& info) {
  if (!info.constant && !info.elements) return std::nullopt;
  return info.Sizes();
}

IntList::IntList(NodeReader& node, std::string_view name, bool is_attribute, int input)
    : name_(name), input_(is_attribute ? -1 : input) {
  if (!is_attribute || !node.Has(name)) return;
  const std::vector<int64_t> numbers = node.Ints(name);
  attribute_.emplace(numbers.begin(), numbers.end());
}

std::optional<SizeElements> IntList::Elements(const NodeInfo& node) const {
  const std::optional<Shape> numbers = Numbers(node);
  if (!numbers) return node.input(input_).Sizes();
  SizeElements elements;
  for (const int64_t number : *numbers) elements.push_back({number, true});
  return elements;
}

std::optional<Shape> IntList::Numbers(const NodeInfo& node) const {
  if (attribute_) return attribute_;
  if (!given(node) || node.input(input_).size() == 0) return Shape();
  const Tensor* tensor = node.constant(input_);
  if (tensor == nullptr) return std::nullopt;
  if (!IsFloat(tensor->dtype())) return tensor->ToInts();
  // In opset 1, some lists had the data's element type, so they may be floats.
  constexpr auto kBound = static_cast<double>(kMaxElements);
  Shape numbers;
  for (int64_t i = 0; i < tensor->size(); ++i) {
    const double number = tensor->DoubleAt(i);
    numbers.push_back(static_cast<int64_t>(std::abs(number) < kBound ? number : -kBound));
  }
  return numbers;
}

absl::StatusOr<std::optional<Shape>> IntList::Sizes(const NodeInfo& node) const {
  const std::optional<SizeElements> elements = Elements(node);
  if (!elements) return std::nullopt;
  Shape sizes;
  for (const SizeElement& element : *elements) {
    if (element.known && element.value < 0) {
      return Invalid("%s must not hold negative numbers, but element %d is %d", name_, sizes.size(),
                     element.value);
    }
    sizes.push_back(element.value);
  }
  return sizes;
}

absl::Status IntList::Check(const NodeInfo& node, int64_t most) const {
  if (!given(node)) return absl::OkStatus();
  if (!attribute_ && node.input(input_).rank() > 1) {
    return Invalid("%s must be a list, of rank 1, but is %s", name_, node.input(input_).ToString());
  }
  const int64_t length = attribute_ ? std::ssize(*attribute_) : node.input(input_).size();
  if (length <= most) return absl::OkStatus();
  return Invalid("%s may hold at most %d numbers, but holds %d", name_, most, length);
}

absl::StatusOr<Shape> ResolveAxes(Dims axes, int64_t rank) {
  Shape resolved;
  for (const int64_t axis : axes) {
    ASSIGN_OR_RETURN(const int front, ResolveAxis(axis, rank));
    if (std::ranges::count(resolved, front) > 0) {
      return Invalid("axes must differ, but axis %d is given twice", front);
    }
    resolved.push_back(front);
  }
  return resolved;
}

Shape AllAxes(int64_t rank) {
  Shape axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

absl::Status CheckOneElement(const NodeInfo& node, int input, std::string_view name) {
  if (!node.has_input(input) || !SurelyDiffer(node.input(input).size(), 1)) return absl::OkStatus();
  return Invalid("%s must hold one element, but is %s", name, node.input(input).ToString());
}

absl::Status CheckRank(const ValueInfo& info, std::string_view name, int least, int most) {
  if (info.rank() >= least && info.rank() <= most) return absl::OkStatus();
  const std::string more = most == least                             ? ""
                           : most == std::numeric_limits<int>::max() ? " or more"
                                                                     : absl::StrCat(" to ", most);
  return Invalid("%s must have rank %d%s, but is %s", name, least, more, info.ToString());
}

absl::Status IndexOutOfRange(int64_t index, int64_t position, int64_t axis, int64_t size) {
  if (size == 0) return Invalid("index %d is out of range, since axis %d is empty", index, axis);
  return Invalid(
      "index %d is out of range: expected [%d, %d] for axis %d of size %d (element %d of the "
      "indices)",
      index, -size, size - 1, axis, size, position);
}

absl::Status ResolveIndices(const Tensor& indices, Dims sizes, int first_axis, int64_t* to) {
  return indices.dtype() == DType::kInt32
             ? ResolveIndicesOf(indices.values<int32_t>(), sizes, first_axis, to)
             : ResolveIndicesOf(indices.values<int64_t>(), sizes, first_axis, to);
}

int64_t LongestText(const Tensor& source) {
  return source.dtype() == DType::kString ? source.MaxStringLength() : 0;
}

absl::Status CheckTextFits(int64_t longest, int64_t count) {
  if (longest == 0 || count <= 1) return absl::OkStatus();
  return Reservation::Make(std::min(MultiplySizes(longest, count), kMaxElements)).status();
}

absl::Status CheckCopiesFit(const Tensor& source, int64_t count) {
  return count <= 1 ? absl::OkStatus() : CheckTextFits(LongestText(source), count);
}

absl::StatusOr<Tensor> Converted(const Tensor& tensor, DType type) {
  ASSIGN_OR_RETURN(Tensor copy, Tensor::Allocate(type, tensor.shape()));
  simd::Convert(tensor.dtype(), tensor.data(), tensor.size(), type, copy.mutable_data());
  return copy;
}

Kernel CopyKernel(simd::StridedCopy copy, int64_t first) {
  if (copy.is_one_run()) return Kernel::View({first});
  return [copy = std::move(copy), first](RunContext& run) {
    const Tensor& from = run.input_tensor(0);
    Tensor& to = run.output_tensor(0);
    if (to.size() > from.size()) RETURN_IF_ERROR(CheckCopiesFit(from, to.size()));
    copy.Run(from.data() + first * ElementSize(from.dtype()), to.mutable_data(), run.parallel());
    return absl::OkStatus();
  };
}

std::optional<int> BatchAxisOtherThan(const BatchContext& ctx, int64_t axis) {
  const std::optional<int> rows = ctx.SoleBatchAxis(0);
  return rows == (axis < 0 ? axis + ctx.input(0).rank() : axis) ? std::nullopt : rows;
}

}  // namespace onnxd
