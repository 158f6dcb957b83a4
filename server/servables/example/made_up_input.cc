#include "server/servables/example/made_up_input.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/tensor/half.h"

namespace onnxd {
namespace {

using WholeNumbers =
    TypeList<int64_t, int32_t, int16_t, int8_t, uint64_t, uint32_t, uint16_t, uint8_t>;

int64_t UsualSize(const ValueSpec& spec, size_t axis, std::string_view dim_name) {
  constexpr int64_t kSide = 224;
  const Dims shape = spec.shape;
  if (axis == 0 || absl::StrContainsIgnoreCase(dim_name, "batch")) return 1;
  if (absl::StrContainsIgnoreCase(spec.name, "past") && shape.size() >= 3 &&
      (dim_name.empty() ? axis + 2 == shape.size()
                        : absl::StrContainsIgnoreCase(dim_name, "past"))) {
    return 0;
  }
  if (shape.size() == 4 && shape[2] < 0 && shape[3] < 0) return axis == 1 ? 3 : kSide;
  if (shape.size() == 4 && shape[1] < 0 && shape[2] < 0) return kSide;
  return 16;
}

std::string UsualValue(const ValueSpec& spec) {
  if (spec.dtype == DType::kString) return "example";
  if (absl::StrContainsIgnoreCase(spec.name, "mask")) return "1";
  // Some models have only one token type.
  return IsInteger(spec.dtype) && !absl::StrContainsIgnoreCase(spec.name, "type") ? "1" : "0";
}

// Empty if the graph gives no lead. A test of many elements is ignored, since it usually looks for
// padding.
std::vector<std::string> ExpectedValues(const ValueSpec& spec, const ComparedValues& compared) {
  const bool is_single = spec.has_rank && ElementCount(spec.shape) == 1;
  std::vector<std::string> values =
      compared.categories.empty() && is_single ? compared.tested : compared.categories;
  std::erase_if(values, [&](const std::string& value) { return !CanHold(spec.dtype, value); });
  const bool one_a_column = !spec.shape.empty() && spec.shape.back() == std::ssize(values);
  if (!one_a_column && !values.empty()) values.resize(1);
  return values;
}

// Types that the protocol lacks stay zero.
void SetElement(const MadeUpInput& input, int64_t index, Tensor& tensor) {
  const std::string& text = input.values[index];
  double real = 0;
  int64_t whole = 0;
  if (!absl::SimpleAtod(text, &real)) real = 0;
  if (!absl::SimpleAtoi(text, &whole)) whole = 0;
  const auto set = [&]<typename T>(T value) { tensor.mutable_data<T>()[index] = std::move(value); };
  if (std::string file; input.dtype == DType::kString) {
    set(input.is_file && absl::Base64Unescape(text, &file) ? file : text);
  } else if (WholeNumbers::kSet.contains(input.dtype)) {
    WholeNumbers::Visit(input.dtype, [&]<typename T>() { set(static_cast<T>(whole)); });
  }
  if (input.dtype == DType::kBool) set(whole != 0);
  if (input.dtype == DType::kFloat64) set(real);
  if (input.dtype == DType::kFloat32) set(static_cast<float>(real));
  if (input.dtype == DType::kFloat16) set(ToFloat16(real));
  if (input.dtype == DType::kBFloat16) set(ToBFloat16(static_cast<float>(real)));
}

}  // namespace

bool CanHold(DType dtype, std::string_view value) {
  constexpr size_t kMaxTextBytes = 256;
  if (dtype == DType::kString) return value.size() <= kMaxTextBytes && Printable(value) == value;
  if (int64_t whole = 0; absl::SimpleAtoi(value, &whole)) {
    if (absl::StrCat(whole) != value) return false;
    if (dtype == DType::kBool) return whole == 0 || whole == 1;
    if (WholeNumbers::kSet.contains(dtype)) {
      return WholeNumbers::Visit(dtype, [&]<typename T>() { return std::in_range<T>(whole); });
    }
  }
  constexpr double kMaxFloat16 = 65504;
  double real = 0;
  return IsFloat(dtype) && absl::SimpleAtod(value, &real) && absl::StrCat(real) == value &&
         std::abs(real) <= (dtype == DType::kFloat16 ? kMaxFloat16 : 1e38);
}

absl::StatusOr<Tensor> ToTensor(const MadeUpInput& input) {
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(input.dtype, input.shape));
  int64_t filled = std::min<int64_t>(std::ssize(input.values), tensor.size());
  for (int64_t i = 0; i < filled; ++i) SetElement(input, i, tensor);
  for (; filled > 0 && filled < tensor.size(); filled *= 2) {
    CopyElements(input.dtype, tensor.data(), std::min(filled, tensor.size() - filled),
                 tensor.mutable_data() + filled * ElementSize(input.dtype));
  }
  RETURN_IF_ERROR(tensor.ReserveCharacters());
  return tensor;
}

absl::StatusOr<std::vector<NamedValue>> ToTensors(const MadeUpInputs& inputs) {
  std::vector<NamedValue> tensors;
  for (const MadeUpInput& input : inputs) {
    ASSIGN_OR_RETURN(Tensor tensor, ToTensor(input));
    tensors.push_back({input.name, std::move(tensor)});
  }
  return tensors;
}

MadeUpInputs GuessInputs(std::span<const ValueSpec> specs,
                         const std::map<std::string, ComparedValues>& compared) {
  std::map<std::string, int64_t> named_sizes;
  MadeUpInputs inputs;
  for (const ValueSpec& spec : specs) {
    MadeUpInput& input = inputs.emplace_back(spec.name, spec.dtype, spec.shape);
    for (size_t axis = 0; axis < input.shape.size(); ++axis) {
      int64_t& size = input.shape[axis];
      if (size >= 0) continue;
      const std::string name = axis < spec.dim_names.size() ? spec.dim_names[axis] : "";
      size = UsualSize(spec, axis, name);
      if (!name.empty()) size = named_sizes.emplace(name, size).first->second;
    }
    if (!spec.has_rank) input.shape = {1};
    const auto found = compared.find(spec.name);
    if (found != compared.end()) input.values = ExpectedValues(spec, found->second);
    // A plain list of bytes is usually a file for ImageDecoder, which decodes anything else as
    // empty.
    if (std::string image; spec.dtype == DType::kUint8 && spec.shape == Shape{kUnknown} &&
                           input.values.empty() && absl::Base64Unescape(kExampleImage, &image)) {
      input.shape = {std::ssize(image)};
      for (const char byte : image)
        input.values.push_back(absl::StrCat(static_cast<int>(static_cast<uint8_t>(byte))));
    }
    if (input.values.empty()) input.values = {UsualValue(spec)};
  }
  return inputs;
}

}  // namespace onnxd
