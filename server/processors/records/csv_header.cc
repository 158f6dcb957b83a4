#include "server/processors/records/csv_header.h"

#include <utf8_validity.h>

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/processors/records/csv_cells.h"

namespace onnxd {
namespace {

using HeaderCells = std::span<const std::string>;
using Targets = std::vector<ColumnTarget>;

constexpr size_t kNone = SIZE_MAX;

// What the header has, and the likely reasons why that is not what the model needs.
std::string Describe(HeaderCells header) {
  constexpr size_t kShown = 20;
  std::vector<std::string_view> names;
  bool is_utf8 = true;
  for (const std::string& name : header) {
    if (!name.empty()) names.emplace_back(name);
    is_utf8 = is_utf8 && utf8_range::IsStructurallyValid(name);
  }
  std::string text = absl::StrCat("It has ", ColumnList(names, kShown));
  if (!is_utf8) absl::StrAppend(&text, ". It is not UTF-8: save the file as CSV UTF-8");
  if (names.size() == 1) {
    absl::StrAppend(&text,
                    ". The header must come first, with no title above it, and have commas, "
                    "semicolons or tabs between its names");
  }
  return text;
}

std::string LooseName(std::string_view name) { return ExportedName(FoldedName(name)); }

// Finds each name's column. Exact matches come first, and the loosest ones last.
class NameMatcher {
 public:
  NameMatcher(HeaderCells header, const TableSchema& schema)
      : header_(header),
        schema_(schema),
        names_(schema.ColumnNames()),
        columns_(names_.size(), kNone),
        taken_(header.size()) {}

  absl::StatusOr<Targets> Match() {
    RETURN_IF_ERROR(Assign([](std::string_view name) { return std::string(name); }));
    RETURN_IF_ERROR(Assign(FoldedName));
    RETURN_IF_ERROR(Assign(LooseName));
    std::vector<std::string_view> missing;
    Targets targets;
    for (size_t i = 0; i < names_.size(); ++i) {
      if (columns_[i] == kNone) missing.push_back(names_[i]);
      targets.push_back(schema_.columns.empty()
                            ? ColumnTarget{columns_[i], i, 0}
                            : ColumnTarget{columns_[i], 0, static_cast<int64_t>(i)});
    }
    if (missing.empty()) return targets;
    return Invalid("the header lacks %s. %s", ColumnList(missing), Describe(header_));
  }

 private:
  // Pairs the names and columns that are still free and have the same key.
  absl::Status Assign(std::string (*key)(std::string_view)) {
    absl::flat_hash_map<std::string, size_t> wanted;
    for (size_t i = 0; i < names_.size(); ++i) {
      if (columns_[i] != kNone) continue;
      const auto [entry, is_new] = wanted.try_emplace(key(names_[i]), i);
      // A column could be either of two such names.
      if (!is_new) entry->second = kNone;
    }
    for (size_t column = 0; column < header_.size() && !wanted.empty(); ++column) {
      if (taken_[column] || header_[column].empty()) continue;
      const auto found = wanted.find(key(header_[column]));
      if (found == wanted.end() || found->second == kNone) continue;
      size_t& assigned = columns_[found->second];
      if (assigned != kNone) {
        return Invalid("the header has %s twice, as columns %d and %d",
                       Quoted(names_[found->second]), assigned + 1, column + 1);
      }
      assigned = column;
      taken_[column] = true;
    }
    return absl::OkStatus();
  }

  HeaderCells header_;
  const TableSchema& schema_;
  std::vector<std::string_view> names_;
  // For each name, its column or kNone.
  std::vector<size_t> columns_;
  std::vector<bool> taken_;
};

// Taking a row of data for the header would silently lose that row.
bool LooksLikeData(HeaderCells header, const Targets& targets, const TableSchema& schema) {
  bool any_number = false;
  // pandas names the columns of a plain array 0, 1, 2 and so on.
  bool counts_up = targets.size() > 1;
  for (size_t i = 0; i < targets.size(); ++i) {
    const std::string& name = header[targets[i].column];
    counts_up = counts_up && name == absl::StrCat(i);
    if (schema.inputs[targets[i].input].dtype == DType::kString) continue;
    const std::string word = FoldedName(name);
    if (!IsNumber(name) && word != "true" && word != "false" && word != "nan") return false;
    any_number = true;
  }
  return any_number && !counts_up;
}

absl::StatusOr<Targets> MatchByPosition(HeaderCells header, const TableSchema& schema) {
  const bool one_input = schema.inputs.size() == 1;
  const int64_t named = std::ssize(header) - std::ranges::count(header, std::string());
  std::vector<int64_t> widths;
  int64_t total = 0;
  for (const TableInput& input : schema.inputs) {
    widths.push_back(IsKnown(input.width()) ? input.width() : one_input ? named : 1);
    total = AddSizes(total, widths.back());
  }
  if (named != total) {
    return Invalid(
        "the model takes %s by position, but the header names %d. %s%s", Counted(total, "column"),
        named, Describe(header),
        one_input ? ". To pick columns by name, list them as \"columns\" in onnxd.json" : "");
  }
  Targets targets;
  size_t column = 0;
  for (size_t input = 0; input < widths.size(); ++input) {
    for (int64_t offset = 0; offset < widths[input]; ++offset) {
      while (header[column].empty()) ++column;
      targets.push_back({column++, input, offset});
    }
    if (one_input || widths[input] != 1) continue;
    const std::string_view name = schema.inputs[input].name;
    if (header[column - 1] != name && std::ranges::count(header, name) > 0) {
      return Invalid("the model takes its columns by position, so %s must be column %d",
                     Quoted(name), column);
    }
  }
  if (!LooksLikeData(header, targets, schema)) return targets;
  return Invalid("expected a header that names the columns, but got values; add one above them");
}

bool MatchesByName(HeaderCells header, const TableSchema& schema) {
  if (!schema.columns.empty()) return true;
  if (schema.inputs.size() > 1) {
    return std::ranges::all_of(schema.inputs, [](const auto& input) { return input.width() <= 1; });
  }
  const std::string name = LooseName(schema.inputs[0].name);
  return schema.inputs[0].width() == 1 &&
         std::ranges::any_of(header, [&](const auto& each) { return LooseName(each) == name; });
}

}  // namespace

absl::StatusOr<Targets> MatchHeader(HeaderCells header, const TableSchema& schema) {
  for (const std::string& name : header) RETURN_IF_ERROR(schema.CheckIgnorable(name));
  return MatchesByName(header, schema) ? NameMatcher(header, schema).Match()
                                       : MatchByPosition(header, schema);
}

}  // namespace onnxd
