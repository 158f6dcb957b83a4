#include "server/processors/records/csv_cells.h"

#include <utf8_validity.h>
#include <utf8proc.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

constexpr int kNfc = UTF8PROC_STABLE | UTF8PROC_COMPOSE;
constexpr int kNfkcCaseFold = kNfc | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE;

// Normalizing takes quadratic time in a run of accents. Names and categories are shorter than this.
constexpr size_t kMaxNormalizedBytes = 256;

// Text that is ASCII, too long, or not UTF-8 is returned as it is.
std::string Normalized(std::string text, int form) {
  if (text.size() > kMaxNormalizedBytes || std::ranges::all_of(text, absl::ascii_isascii)) {
    return text;
  }
  uint8_t* mapped = nullptr;
  const auto size = utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
                                 &mapped, static_cast<utf8proc_option_t>(form));
  if (size >= 0) text.assign(reinterpret_cast<const char*>(mapped), size);
  std::free(mapped);
  return text;
}

bool HasDigit(std::string_view text) { return std::ranges::any_of(text, absl::ascii_isdigit); }

}  // namespace

absl::StatusOr<Cell> CellParser::Parse(const CsvCell& cell, DType dtype, int64_t row) {
  if (dtype != DType::kString) return ParseNumber(absl::StripAsciiWhitespace(cell.raw), dtype, row);
  if (!utf8_range::IsStructurallyValid(cell.raw)) {
    return Invalid("%s is not UTF-8; save the file as CSV UTF-8", Quoted(cell.raw));
  }
  // Some systems store an accent as a character of its own, which no model's categories match.
  scratch_ = Normalized(cell.Text(), kNfc);
  return Cell(std::string_view(scratch_));
}

absl::StatusOr<Cell> CellParser::ParseNumber(std::string_view text, DType dtype, int64_t row) {
  if (text.empty()) return Cell(nullptr);
  if (!IsFloat(dtype)) {
    if (int64_t value = 0; absl::SimpleAtoi(text, &value)) return Cell(value);
    if (uint64_t value = 0; absl::SimpleAtoi(text, &value)) return Cell(value);
  }
  std::string_view with_point = text;
  const size_t mark = decimal_commas_ ? text.find_first_of(".,") : std::string_view::npos;
  if (mark != std::string_view::npos && text[mark] == ',') {
    scratch_ = text;
    scratch_[mark] = '.';
    with_point = scratch_;
  }
  if (double value = 0; absl::SimpleAtod(with_point, &value)) {
    if (std::isinf(value) && HasDigit(text)) return Invalid("%s is too large", Quoted(text));
    if (mark != std::string_view::npos) RETURN_IF_ERROR(CheckDecimalMark(text, mark, dtype, row));
    return Cell(value);
  }
  if (absl::EqualsIgnoreCase(text, "true")) return Cell(true);
  if (absl::EqualsIgnoreCase(text, "false")) return Cell(false);
  if (absl::StrContains(text, ',') && HasDigit(text)) {
    return Invalid(
        "expected a number, but got %s. Thousands separators are not read, and decimal commas only "
        "where semicolons or tabs separate the cells",
        Quoted(text));
  }
  return Cell(text);
}

// Where either mark may be the decimal one, the other separates thousands: 1.234 may mean 1234.
absl::Status CellParser::CheckDecimalMark(std::string_view text, size_t position, DType dtype,
                                          int64_t row) {
  if (!IsFloat(dtype) && text.substr(position + 1) == "000") {
    return Invalid("%s may have a thousands separator; write the integer with digits only",
                   Quoted(text));
  }
  if (mark_ == 0) {
    mark_ = text[position];
    mark_row_ = row;
  }
  if (text[position] == mark_) return absl::OkStatus();
  return Invalid(
      "%s has a %s, but a number in row %d has a %s. Use one decimal mark, and no thousands "
      "separators",
      Quoted(text), mark_ == ',' ? "point" : "comma", mark_row_, mark_ == ',' ? "comma" : "point");
}

bool IsNumber(std::string_view text) {
  double value = 0;
  return HasDigit(text) && absl::SimpleAtod(absl::StrReplaceAll(text, {{",", "."}}), &value);
}

std::string FoldedName(std::string_view name) {
  return absl::AsciiStrToLower(
      absl::StripAsciiWhitespace(Normalized(std::string(name), kNfkcCaseFold)));
}

}  // namespace onnxd
