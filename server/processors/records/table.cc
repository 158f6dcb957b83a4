#include "server/processors/records/table.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/tensor/half.h"

namespace onnxd {
namespace {

using Integers = TypeList<int64_t, int32_t, int16_t, int8_t, uint64_t, uint32_t, uint16_t, uint8_t>;

absl::Status Unexpected(std::string_view expected, const Cell& cell) {
  const auto describe = []<typename T>(T value) -> std::string {
    if constexpr (std::is_null_pointer_v<T>) {
      return "no value";
    } else if constexpr (std::is_class_v<T>) {
      return absl::StrCat("the text ", Quoted(value));
    } else if constexpr (std::is_floating_point_v<T>) {
      return absl::StrFormat("%.15g", value);
    } else {
      return absl::StrFormat("%v", value);
    }
  };
  return Invalid("expected %s, but got %s", expected, std::visit(describe, cell));
}

// False for a cell that is not a whole number in the range of T.
template <typename T>
bool ToInteger(const Cell& cell, T& out) {
  const auto store = [&](auto value) {
    out = static_cast<T>(value);
    return std::in_range<T>(value);
  };
  if (const auto* value = std::get_if<int64_t>(&cell)) return store(*value);
  if (const auto* value = std::get_if<uint64_t>(&cell)) return store(*value);
  if (const auto* value = std::get_if<bool>(&cell)) return store(int{*value});
  // Above 2^53, a double may not be the integer that was written.
  const auto* value = std::get_if<double>(&cell);
  return value != nullptr && std::abs(*value) < 0x1p53 && std::trunc(*value) == *value &&
         store(static_cast<int64_t>(*value));
}

absl::Status StoreFloat(const Cell& cell, Tensor& tensor, int64_t index) {
  if (std::holds_alternative<std::string_view>(cell)) return Unexpected("a number", cell);
  const double value = std::visit(
      []<typename T>(T number) {
        if constexpr (std::is_arithmetic_v<T>) {
          return static_cast<double>(number);
        } else {
          return std::numeric_limits<double>::quiet_NaN();
        }
      },
      cell);
  if (tensor.dtype() == DType::kFloat32) {
    tensor.mutable_data<float>()[index] = static_cast<float>(value);
  } else if (tensor.dtype() == DType::kFloat64) {
    tensor.mutable_data<double>()[index] = value;
  } else {
    tensor.mutable_data<uint16_t>()[index] = tensor.dtype() == DType::kFloat16
                                                 ? ToFloat16(value)
                                                 : ToBFloat16(static_cast<float>(value));
  }
  if (std::isinf(tensor.DoubleAt(index)) == std::isinf(value)) return absl::OkStatus();
  return Unexpected(absl::StrCat("a number that ", tensor.dtype(), " can hold"), cell);
}

absl::Status StoreCell(const Cell& cell, Tensor& tensor, int64_t index) {
  const DType dtype = tensor.dtype();
  if (dtype == DType::kString) {
    const auto* text = std::get_if<std::string_view>(&cell);
    if (text == nullptr && !std::holds_alternative<std::nullptr_t>(cell)) {
      return Unexpected("a string", cell);
    }
    tensor.mutable_data<std::string>()[index] = text != nullptr ? *text : std::string_view();
    return absl::OkStatus();
  }
  if (dtype == DType::kBool) {
    uint8_t& out = tensor.mutable_data<uint8_t>()[index];
    return ToInteger(cell, out) && out <= 1 ? absl::OkStatus() : Unexpected("true or false", cell);
  }
  if (!Integers::kSet.contains(dtype)) return StoreFloat(cell, tensor, index);
  const bool stored = Integers::Visit(
      dtype, [&]<typename T>() { return ToInteger(cell, tensor.mutable_data<T>()[index]); });
  if (stored) return absl::OkStatus();
  return Unexpected(absl::StrCat("an integer that ", dtype, " can hold"), cell);
}

absl::Status Grow(DType dtype, int64_t needed, Tensor& values) {
  ASSIGN_OR_RETURN(Tensor larger,
                   Tensor::Allocate(dtype, Shape{std::max(needed, 2 * values.size())}));
  if (dtype == DType::kString) {
    std::ranges::move(values.mutable_values<std::string>(), larger.mutable_data<std::string>());
  } else if (values) {
    CopyElements(dtype, values.data(), values.size(), larger.mutable_data());
  }
  values = std::move(larger);
  return absl::OkStatus();
}

// `pattern` with `count` values, if it has at most one dynamic dimension and can hold that many.
std::optional<Shape> WithCount(Shape pattern, int64_t count) {
  if (auto* const dynamic = std::ranges::find(pattern, kUnknown); dynamic != pattern.end()) {
    *dynamic = 1;
    *dynamic = count / std::max<int64_t>(ElementCount(pattern), 1);
  }
  if (!IsKnown(pattern) || ElementCount(pattern) != count) return std::nullopt;
  return pattern;
}

std::string ValuesText(Dims shape) {
  if (shape.size() <= 1 && IsKnown(shape)) return Counted(ElementCount(shape), "value");
  return absl::StrCat("the shape ", ShapeString(shape));
}

}  // namespace

std::vector<std::string_view> TableSchema::ColumnNames() const {
  std::vector<std::string_view> names(columns.begin(), columns.end());
  if (!names.empty()) return names;
  for (const TableInput& input : inputs) names.push_back(input.name);
  return names;
}

absl::Status TableSchema::CheckIgnorable(std::string_view name) const {
  if (std::ranges::count(optional_inputs, name) == 0) return absl::OkStatus();
  return Invalid("%s is an optional input, which only /v2/models/NAME/infer can set", Quoted(name));
}

absl::Status TableBuilder::FitRow(size_t input, Dims shape) {
  std::optional<Shape>& wanted = inputs_[input].row_shape;
  if (!wanted || std::ranges::equal(*wanted, shape, std::not_fn(SurelyDiffer))) {
    wanted.emplace(shape.begin(), shape.end());
    return absl::OkStatus();
  }
  std::optional<Shape> filled;
  if (shape.size() <= 1) filled = WithCount(*wanted, ElementCount(shape));
  if (!filled) return Invalid("expected %s, but got %s", ValuesText(*wanted), ValuesText(shape));
  wanted = std::move(filled);
  return absl::OkStatus();
}

absl::Status TableBuilder::Store(size_t input, int64_t index, const Cell& cell) {
  Tensor& values = values_[input];
  if (index >= values.size()) RETURN_IF_ERROR(Grow(inputs_[input].dtype, index + 1, values));
  return StoreCell(cell, values, index);
}

absl::StatusOr<Table> TableBuilder::Finish(int64_t rows) {
  if (rows == 0) return Invalid("the table has no rows");
  Table table{.rows = rows};
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Shape shape = inputs_[i].row_shape.value_or(Shape());
    shape.insert(shape.begin(), rows);
    RETURN_IF_ERROR(CheckElementCount(shape));
    if (!values_[i]) RETURN_IF_ERROR(Grow(inputs_[i].dtype, 0, values_[i]));
    RETURN_IF_ERROR(values_[i].ReserveCharacters());
    table.tensors.push_back(values_[i].View(shape));
  }
  return table;
}

std::string ExportedName(std::string_view column) {
  std::string name(!column.empty() && absl::ascii_isdigit(column.front()) ? "_" : "");
  for (const char byte : column) {
    const bool kept = absl::ascii_isalnum(byte) || !absl::ascii_isascii(byte) || byte == '+';
    name += kept ? byte : '_';
  }
  return name;
}

std::string ColumnList(std::span<const std::string_view> names, size_t max_shown) {
  std::string text = names.size() == 1 ? "the column " : "the columns ";
  const size_t shown = std::min(names.size(), max_shown);
  for (size_t i = 0; i < shown; ++i) absl::StrAppend(&text, i > 0 ? ", " : "", Quoted(names[i]));
  if (shown < names.size()) absl::StrAppend(&text, " and ", names.size() - shown, " more");
  return text;
}

}  // namespace onnxd
