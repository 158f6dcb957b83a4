// A table of rows as a graph's input tensors, whatever format the table came in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// Readers check the deadline once in this many rows.
inline constexpr int64_t kRowsPerCheck = 1024;

struct TableInput {
  std::string_view name;
  // A float of 16 bits or more, an integer of 8 bits or more, bool or string.
  DType dtype = DType::kUndefined;
  // The shape of one row, in which kUnknown is dynamic. nullopt if even the rank is unknown.
  std::optional<Shape> row_shape;

  // The number of values in a row, or kUnknown.
  int64_t width() const { return row_shape ? ElementCount(*row_shape) : kUnknown; }
};

// What a model needs of a table. The names are borrowed.
struct TableSchema {
  // At least one.
  std::vector<TableInput> inputs;
  // The setting `columns`. If it is not empty, there is one input, with that many values a row.
  std::span<const std::string> columns;
  // A table cannot set these, and ignoring such a column would give a wrong answer.
  std::vector<std::string_view> optional_inputs;

  // The names that a table's columns are matched with: `columns`, or else those of the inputs.
  std::vector<std::string_view> ColumnNames() const;
  // Call this for a column that matches none of those names.
  absl::Status CheckIgnorable(std::string_view name) const;
};

struct Table {
  // At least one.
  int64_t rows = 0;
  // One for each of the schema's inputs, with the rows on its first axis.
  std::vector<Tensor> tensors;
};

// Null stands for an empty cell too.
using Cell = std::variant<std::nullptr_t, bool, int64_t, uint64_t, double, std::string_view>;

// Gathers cells in tensors that grow as needed, within the memory budget.
class TableBuilder {
 public:
  explicit TableBuilder(const TableSchema& schema)
      : inputs_(schema.inputs), values_(inputs_.size()) {}

  // The schema's input, with the dynamic dimensions that FitRow has settled.
  const TableInput& input(size_t index) const { return inputs_[index]; }

  // Checks the shape that a row's values came in. A flat list fits any shape with that many
  // values. The first row settles the dynamic dimensions, and later rows must agree with it.
  absl::Status FitRow(size_t input, Dims shape);

  // Converts a cell to the input's type, and stores it at a row-major index. Null is NaN for floats
  // and the empty string for strings. The error does not say where the cell is.
  absl::Status Store(size_t input, int64_t index, const Cell& cell);

  // Every value of the first `rows` rows must have been stored.
  absl::StatusOr<Table> Finish(int64_t rows);

 private:
  std::vector<TableInput> inputs_;
  std::vector<Tensor> values_;
};

// The name that skl2onnx gives a column's input: "size (cm)" becomes "size__cm_".
std::string ExportedName(std::string_view column);

// `the column "a"`, or `the columns "a", "b"`. Past `max_shown` names, it gives their number.
std::string ColumnList(std::span<const std::string_view> names, size_t max_shown = SIZE_MAX);

}  // namespace onnxd
