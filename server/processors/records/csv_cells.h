// What the text of a CSV cell means.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/processors/records/csv_reader.h"
#include "server/processors/records/table.h"

namespace onnxd {

// Reads the cells of one file, which must agree on their decimal mark.
class CellParser {
 public:
  // Decimal commas are read unless the separator is a comma.
  explicit CellParser(char separator) : decimal_commas_(separator != ',') {}

  // The cell's value for an input of that type. Text that is not a number stays text, which is
  // valid until the next call.
  absl::StatusOr<Cell> Parse(const CsvCell& cell, DType dtype, int64_t row);

 private:
  absl::StatusOr<Cell> ParseNumber(std::string_view text, DType dtype, int64_t row);
  absl::Status CheckDecimalMark(std::string_view text, size_t position, DType dtype, int64_t row);

  bool decimal_commas_;
  // The first decimal mark that was seen, and its row.
  char mark_ = 0;
  int64_t mark_row_ = 0;
  std::string scratch_;
};

// Whether the text is a number, with either decimal mark.
bool IsNumber(std::string_view text);

// A column's name without the differences that people do not see as such: of letter case, of
// Unicode form, and of spaces at its ends.
std::string FoldedName(std::string_view name);

}  // namespace onnxd
