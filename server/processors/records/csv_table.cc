#include "server/processors/records/csv_table.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/records/csv_cells.h"
#include "server/processors/records/csv_header.h"
#include "server/processors/records/csv_reader.h"

namespace onnxd {
namespace {

// In the order in which they are tried: a name is more likely to hold a comma than a tab.
constexpr std::string_view kSeparators = "\t;,";
constexpr int64_t kMaxColumns = 1 << 20;
// A column's name, cell and target, in vectors that grow.
constexpr int64_t kBytesPerColumn = 256;

struct Header {
  // Positioned after the header.
  CsvReader reader;
  int64_t row = 0;
  std::vector<std::string> names;
  std::vector<ColumnTarget> targets;
  Reservation memory;
};

// Names the mistakes that would otherwise show up as a strange header.
absl::Status CheckIsCsv(std::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (text.empty()) return Invalid("the CSV is empty");
  if (text.starts_with("PK\x03\x04") || text.starts_with("\xD0\xCF\x11\xE0")) {
    return Invalid("expected CSV, but this is a workbook or an archive; save the sheet as CSV");
  }
  if (text.starts_with('{') && absl::StripAsciiWhitespace(text.substr(1)).starts_with('"')) {
    return Invalid("expected CSV, but this is JSON; send that in UTF-8, as application/json");
  }
  const size_t line_end = text.find_first_of("\r\n");
  if (absl::StrContains(text.substr(0, line_end), '\0')) {
    return Invalid("expected CSV, but this is binary, or UTF-16 without a byte-order mark");
  }
  if (line_end != std::string_view::npos) return absl::OkStatus();
  return Invalid(
      "expected CSV with a header and rows, but got one line, which starts with %s. curl's -d "
      "drops line breaks: use --data-binary @FILE",
      Quoted(text.substr(0, 40)));
}

// Excel takes the separator from a first line such as "sep=;".
std::optional<char> DeclaredSeparator(std::string_view text) {
  const bool declared = text.starts_with("sep=") && text.find_first_of("\r\n") == 5;
  return declared ? std::optional(text[4]) : std::nullopt;
}

// Reads the first row that is not empty.
absl::StatusOr<Header> ReadHeader(std::string_view text, char separator) {
  CsvReader reader(text, separator);
  CsvRow row;
  if (DeclaredSeparator(text)) RETURN_IF_ERROR(reader.ReadRow(0, row));
  Header header{.reader = reader};
  // The row is measured first, and read again once its memory is reserved.
  do {
    if (reader.rest().empty()) return Invalid("the CSV is empty");
    header.reader = reader;
    RETURN_IF_ERROR(reader.ReadRow(0, row));
  } while (row.empty);
  if (row.width > kMaxColumns) return Invalid("the header has over %d columns", kMaxColumns);
  const int64_t bytes = std::ssize(header.reader.rest()) - std::ssize(reader.rest());
  ASSIGN_OR_RETURN(header.memory, Reservation::Make(3 * bytes + kBytesPerColumn * row.width));
  RETURN_IF_ERROR(header.reader.ReadRow(row.width, row));
  header.row = row.number;
  for (const CsvCell& cell : row.cells) header.names.push_back(cell.Text());
  return header;
}

absl::StatusOr<Header> Matched(Header header, const TableSchema& schema) {
  auto targets = MatchHeader(header.names, schema);
  if (!targets.ok()) return At(absl::StrCat("row ", header.row), targets.status());
  header.targets = *std::move(targets);
  return header;
}

// Takes the first separator that splits the header into columns that fit the model. If none does,
// the error is that of the one that gives the most columns.
absl::StatusOr<Header> FindHeader(std::string_view text, const TableSchema& schema) {
  const std::optional<char> declared = DeclaredSeparator(text);
  absl::Status error;
  size_t most_columns = 1;
  for (const char separator : declared ? std::string_view() : kSeparators) {
    absl::StatusOr<Header> header = ReadHeader(text, separator);
    if (absl::IsResourceExhausted(header.status())) return header;
    const size_t columns = header.ok() ? header->names.size() : 0;
    if (columns <= 1) continue;
    header = Matched(*std::move(header), schema);
    if (header.ok()) return header;
    if (columns > most_columns) error = header.status();
    most_columns = std::max(most_columns, columns);
  }
  RETURN_IF_ERROR(error);
  ASSIGN_OR_RETURN(Header header, ReadHeader(text, declared.value_or(',')));
  return Matched(std::move(header), schema);
}

class RowReader {
 public:
  RowReader(Header header, const TableSchema& schema)
      : header_(std::move(header)),
        builder_(schema),
        parser_(header_.reader.separator()),
        widths_(schema.inputs.size()) {
    for (const ColumnTarget& target : header_.targets) ++widths_[target.input];
    while (header_.names[named_width_ - 1].empty()) --named_width_;
  }

  absl::StatusOr<Table> Read(const RunControl& control) {
    for (size_t input = 0; input < widths_.size(); ++input) {
      const absl::Status fits = builder_.FitRow(input, Shape{widths_[input]});
      if (!fits.ok()) return At("the columns of input " + Quoted(builder_.input(input).name), fits);
    }
    // Empty rows count, and their errors do, only if a row with values follows.
    int64_t rows_with_values = 0;
    absl::Status error;
    CsvRow row;
    while (!header_.reader.rest().empty()) {
      RETURN_IF_ERROR(header_.reader.ReadRow(std::ssize(header_.names), row));
      if (row.number % kRowsPerCheck == 0) RETURN_IF_ERROR(control.Check());
      if (error.ok()) error = StoreRow(row);
      // In a file of one column, "" is how a missing value is written.
      if (row.blank || (row.empty && header_.names.size() > 1)) continue;
      RETURN_IF_ERROR(error);
      rows_with_values = rows_;
    }
    return builder_.Finish(rows_with_values);
  }

 private:
  absl::Status StoreRow(const CsvRow& row) {
    if (row.blank) {
      if (header_.names.size() > 1) return absl::OkStatus();
      return Invalid(
          "row %d is blank, which with one column may be a missing value; write \"\" for that, or "
          "delete the row",
          row.number);
    }
    // Even an extra cell that is empty may show that a separator in a value has shifted the others.
    if (row.width < named_width_ || row.width > std::ssize(header_.names)) {
      return Invalid("row %d has %s, but the header has %d%s", row.number,
                     Counted(row.width, "cell"), header_.names.size(),
                     row.width < named_width_
                         ? ""
                         : ". A cell that holds the separator needs quotes, and decimal commas "
                           "need semicolons or tabs as the separator");
    }
    for (const ColumnTarget& target : header_.targets) {
      const absl::Status status = StoreCell(row, target);
      if (status.ok()) continue;
      return At(
          absl::StrFormat("row %d, column %s", row.number, Quoted(header_.names[target.column])),
          status);
    }
    ++rows_;
    return absl::OkStatus();
  }

  absl::Status StoreCell(const CsvRow& row, const ColumnTarget& target) {
    const DType dtype = builder_.input(target.input).dtype;
    ASSIGN_OR_RETURN(const Cell cell, parser_.Parse(row.cells[target.column], dtype, row.number));
    return builder_.Store(target.input, rows_ * widths_[target.input] + target.offset, cell);
  }

  Header header_;
  TableBuilder builder_;
  CellParser parser_;
  // The number of columns of each input.
  std::vector<int64_t> widths_;
  // The header's width up to its last name.
  int64_t named_width_ = std::ssize(header_.names);
  int64_t rows_ = 0;
};

}  // namespace

absl::StatusOr<Table> ReadCsvTable(std::string_view bytes, const TableSchema& schema,
                                   const RunControl& control) {
  Buffer storage;
  ASSIGN_OR_RETURN(const std::string_view text, DecodeCsv(bytes, storage));
  RETURN_IF_ERROR(CheckIsCsv(text));
  ASSIGN_OR_RETURN(Header header, FindHeader(text, schema));
  return RowReader(std::move(header), schema).Read(control);
}

}  // namespace onnxd
