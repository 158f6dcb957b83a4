// Splits CSV text into rows and cells.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/memory.h"

namespace onnxd {

// A file's bytes without their byte-order mark. If that says UTF-16, the text is converted to UTF-8
// in `storage`. Other text is not checked, so that columns that nobody reads may have any encoding.
absl::StatusOr<std::string_view> DecodeCsv(std::string_view bytes, Buffer& storage);

struct CsvCell {
  // Without the quotes around it or, if it has none, without the spaces.
  std::string_view raw;
  bool quoted = false;

  // With each doubled quote made single.
  std::string Text() const;
};

struct CsvRow {
  // As a spreadsheet shows it: from 1, with blank lines counted, but not line breaks in a cell.
  int64_t number = 0;
  // The number of cells, of which `cells` may hold only the first.
  int64_t width = 0;
  std::vector<CsvCell> cells;
  // Whether every cell is empty.
  bool empty = true;
  // Whether the line has nothing but spaces.
  bool blank = true;
};

// RFC 4180 with any separator. A line ends with CRLF, LF or CR, spaces around a cell are dropped,
// and a quote inside an unquoted cell is text. A copy reads on from the same place.
class CsvReader {
 public:
  CsvReader(std::string_view text, char separator) : rest_(text), separator_(separator) {}

  char separator() const { return separator_; }
  // The text that has not been read.
  std::string_view rest() const { return rest_; }

  // Reads the next row, and keeps up to `max_cells` of its cells, which borrow the text.
  absl::Status ReadRow(int64_t max_cells, CsvRow& row);

 private:
  // Stops at the separator or line end after the cell.
  absl::Status ReadCell(CsvCell& cell);
  bool IsSpace(char byte) const { return byte == ' ' || (byte == '\t' && separator_ != '\t'); }
  bool EndsCell(char byte) const { return byte == separator_ || byte == '\n' || byte == '\r'; }
  void SkipSpaces();

  std::string_view rest_;
  char separator_;
  int64_t rows_read_ = 0;
};

}  // namespace onnxd
