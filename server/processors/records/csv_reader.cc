#include "server/processors/records/csv_reader.h"

#include <utf8proc.h>

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"

namespace onnxd {
namespace {

absl::StatusOr<std::string_view> FromUtf16(std::string_view bytes, bool big_endian,
                                           Buffer& storage) {
  if (bytes.size() % 2 != 0) return Invalid("the UTF-16 text ends in the middle of a character");
  const int64_t units = std::ssize(bytes) / 2;
  const auto unit = [&](int64_t i) {
    const int first = static_cast<uint8_t>(bytes[2 * i]);
    const int second = static_cast<uint8_t>(bytes[2 * i + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  ASSIGN_OR_RETURN(storage, Buffer::Allocate(3 * units));
  size_t size = 0;
  for (int64_t i = 0; i < units; ++i) {
    int code = unit(i);
    if ((code & 0xFC00) == 0xD800 && i + 1 < units && (unit(i + 1) & 0xFC00) == 0xDC00) {
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(++i) & 0x3FF));
    }
    // A lone surrogate becomes invalid UTF-8, which is refused with its cell.
    size += utf8proc_encode_char(code, storage.data<uint8_t>() + size);
  }
  return std::string_view(storage.data<char>(), size);
}

}  // namespace

absl::StatusOr<std::string_view> DecodeCsv(std::string_view bytes, Buffer& storage) {
  if (absl::ConsumePrefix(&bytes, "\xFF\xFE")) return FromUtf16(bytes, false, storage);
  if (absl::ConsumePrefix(&bytes, "\xFE\xFF")) return FromUtf16(bytes, true, storage);
  return absl::StripPrefix(bytes, "\xEF\xBB\xBF");
}

std::string CsvCell::Text() const {
  return quoted ? absl::StrReplaceAll(raw, {{"\"\"", "\""}}) : std::string(raw);
}

absl::Status CsvReader::ReadRow(int64_t max_cells, CsvRow& row) {
  row.number = ++rows_read_;
  row.width = 0;
  row.cells.clear();
  row.empty = true;
  CsvCell cell;
  do {
    ++row.width;
    if (const absl::Status status = ReadCell(cell); !status.ok()) {
      return At(absl::StrFormat("row %d, column %d", row.number, row.width), status);
    }
    if (row.width <= max_cells) row.cells.push_back(cell);
    row.empty = row.empty && cell.raw.empty();
  } while (absl::ConsumePrefix(&rest_, {&separator_, 1}));
  row.blank = row.empty && row.width == 1 && !cell.quoted;
  absl::ConsumePrefix(&rest_, "\r");
  absl::ConsumePrefix(&rest_, "\n");
  return absl::OkStatus();
}

absl::Status CsvReader::ReadCell(CsvCell& cell) {
  SkipSpaces();
  cell.quoted = absl::ConsumePrefix(&rest_, "\"");
  if (!cell.quoted) {
    const auto end = std::ranges::find_if(rest_, [this](char byte) { return EndsCell(byte); });
    cell.raw = {rest_.begin(), end};
    rest_.remove_prefix(cell.raw.size());
    while (!cell.raw.empty() && IsSpace(cell.raw.back())) cell.raw.remove_suffix(1);
    return absl::OkStatus();
  }
  size_t end = rest_.find('"');
  while (end != std::string_view::npos && rest_.substr(end).starts_with("\"\"")) {
    end = rest_.find('"', end + 2);
  }
  if (end == std::string_view::npos) return Invalid("the cell's opening quote is never closed");
  cell.raw = rest_.substr(0, end);
  rest_.remove_prefix(end + 1);
  SkipSpaces();
  if (rest_.empty() || EndsCell(rest_.front())) return absl::OkStatus();
  return Invalid("text follows the cell's closing quote; a quote within quotes must be doubled");
}

void CsvReader::SkipSpaces() {
  while (!rest_.empty() && IsSpace(rest_.front())) rest_.remove_prefix(1);
}

}  // namespace onnxd
