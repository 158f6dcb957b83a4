#include "server/processors/records/json_table.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/common/json_document.h"

namespace onnxd {
namespace {

using Json = simdjson::ondemand::value;

constexpr std::string_view kExpectedBody = R"(expected {"instances": [...]})";

bool IsList(Json& value) { return value.raw_json_token().starts_with('['); }
bool IsObject(Json& value) { return value.raw_json_token().starts_with('{'); }

// Streams the values into their tensors, with no tree in between.
class InstanceReader {
 public:
  InstanceReader(const TableSchema& schema, const RunControl& control)
      : schema_(schema), control_(control), builder_(schema) {}

  absl::StatusOr<JsonTable> Read(std::string_view text) {
    RETURN_IF_ERROR(document_.Open(text));
    Json root;
    RETURN_IF_ERROR(document_.Check(document_.root().get_value().get(root)));
    JsonTable result;
    bool found = false;
    RETURN_IF_ERROR(ForMembers(root, [&](std::string_view key, Json& value) {
      if (key == "parameters" && IsObject(value)) {
        return document_.Check(value.raw_json().get(result.parameters));
      }
      if (key != "instances" && key != "inputs") return absl::OkStatus();
      if (std::exchange(found, true)) return Invalid("%s, but got two such lists", kExpectedBody);
      if (!IsList(value)) return Invalid("%s, but %s is not a list", kExpectedBody, Quoted(key));
      list_name_ = key;
      return ForItems(value, [&](Json& instance) { return ReadInstance(instance); });
    }));
    RETURN_IF_ERROR(document_.CheckEnd());
    if (!found) return Invalid("%s, but \"instances\" is missing", kExpectedBody);
    ASSIGN_OR_RETURN(result.table, builder_.Finish(row_));
    return result;
  }

 private:
  template <typename Visit>
  absl::Status ForItems(Json& list, const Visit& visit) {
    for (auto result : list.get_array()) {
      Json item;
      RETURN_IF_ERROR(document_.Check(result.get(item)));
      RETURN_IF_ERROR(visit(item));
    }
    return absl::OkStatus();
  }

  template <typename Visit>
  absl::Status ForMembers(Json& object, const Visit& visit) {
    for (auto field : object.get_object()) {
      std::string_view key;
      Json value;
      RETURN_IF_ERROR(document_.Check(field.unescaped_key().get(key)));
      RETURN_IF_ERROR(document_.Check(field.value().get(value)));
      RETURN_IF_ERROR(visit(key, value));
    }
    return absl::OkStatus();
  }

  absl::Status ReadInstance(Json& instance) {
    if (row_ % kRowsPerCheck == 0) RETURN_IF_ERROR(control_.Check());
    place_ = {};
    const absl::Status status = IsObject(instance)           ? ReadRecord(instance)
                                : schema_.inputs.size() == 1 ? ReadInput(instance, 0)
                                                             : ReadRowOfInputs(instance);
    if (!status.ok()) return At(PlaceText(), status);
    ++row_;
    return absl::OkStatus();
  }

  std::string PlaceText() const {
    std::string text = absl::StrFormat("row %d (%s[%d])", row_ + 1, list_name_, row_);
    if (!place_.column.empty()) {
      absl::StrAppend(&text, ", column ", Quoted(place_.column));
      if (place_.value > 0) absl::StrAppend(&text, ", value ", place_.value);
    } else if (place_.value > 0) {
      absl::StrAppend(&text, ", column ", place_.value);
      if (place_.value <= std::ssize(schema_.columns)) {
        absl::StrAppend(&text, " (", Quoted(schema_.columns[place_.value - 1]), ")");
      }
    }
    return text;
  }

  absl::Status ReadRecord(Json& record) {
    if (names_.empty()) {
      names_ = schema_.ColumnNames();
      last_row_.assign(names_.size(), -1);
      for (size_t i = 0; i < names_.size(); ++i) by_name_[names_[i]] = i;
    }
    RETURN_IF_ERROR(ForMembers(record, [&](std::string_view key, Json& value) {
      RETURN_IF_ERROR(ReadColumn(key, value));
      place_ = {};
      return absl::OkStatus();
    }));
    std::vector<std::string_view> missing;
    for (size_t i = 0; i < names_.size(); ++i) {
      if (last_row_[i] != row_) missing.push_back(names_[i]);
    }
    if (missing.empty()) return absl::OkStatus();
    if (schema_.columns.empty() && schema_.inputs.size() == 1 && schema_.inputs[0].width() != 1) {
      return Invalid(
          "the model has no names for the columns of its input %s. Send each row as a list, or "
          "name them with the setting \"columns\" in onnxd.json",
          Quoted(names_[0]));
    }
    return Invalid("the record lacks %s", ColumnList(missing));
  }

  absl::Status ReadColumn(std::string_view key, Json& value) {
    auto found = by_name_.find(key);
    if (found == by_name_.end() && schema_.columns.empty())
      found = by_name_.find(ExportedName(key));
    if (found == by_name_.end()) {
      if (key != schema_.inputs[0].name || !IsList(value)) return schema_.CheckIgnorable(key);
      // TensorFlow Serving's clients name the input, which holds all the setting's columns.
      if (std::ranges::count(last_row_, row_) > 0) return Twice(key);
      std::ranges::fill(last_row_, row_);
      return ReadInput(value, 0);
    }
    const size_t column = found->second;
    if (std::exchange(last_row_[column], row_) == row_) return Twice(key);
    place_.column = names_[column];
    return schema_.columns.empty() ? ReadInput(value, column) : ReadOneValue(value, 0, column);
  }

  static absl::Status Twice(std::string_view key) {
    return Invalid("the record gives %s twice", Quoted(key));
  }

  // A list with the inputs in order. One with several values a row has them inline or as a list.
  absl::Status ReadRowOfInputs(Json& row) {
    size_t input = 0;
    int64_t offset = 0;
    const auto wrong_length = [&](std::string_view how) {
      place_ = {};
      return Invalid("expected a record or a list with %s, but got too %s values",
                     ColumnList(schema_.ColumnNames()), how);
    };
    if (!IsList(row)) return wrong_length("few");
    RETURN_IF_ERROR(ForItems(row, [&](Json& item) {
      if (input == schema_.inputs.size()) return wrong_length("many");
      place_ = {.column = schema_.inputs[input].name};
      const int64_t width = schema_.inputs[input].width();
      if (width <= 1 || (offset == 0 && IsList(item))) return ReadInput(item, input++);
      place_.value = offset + 1;
      RETURN_IF_ERROR(ReadOneValue(item, input, offset));
      offset = (offset + 1) % width;
      if (offset == 0) ++input;
      return absl::OkStatus();
    }));
    return input == schema_.inputs.size() ? absl::OkStatus() : wrong_length("few");
  }

  // All that this row has for one input.
  absl::Status ReadInput(Json& value, size_t input) {
    RETURN_IF_ERROR(ReadValues(value, input, 0));
    return builder_.FitRow(input, nesting_);
  }

  // KServe's clients put a column's value in a list of one.
  absl::Status ReadOneValue(Json& value, size_t input, int64_t offset) {
    RETURN_IF_ERROR(ReadValues(value, input, offset));
    return count_ == 1 ? absl::OkStatus() : Invalid("expected 1 value, but got %d", count_);
  }

  // Stores a value or nested lists from `offset` in this row on, and sets `nesting_` and `count_`.
  absl::Status ReadValues(Json& value, size_t input, int64_t offset) {
    nesting_.clear();
    count_ = 0;
    // Only the first row's width may be unknown.
    const int64_t first = offset + (row_ == 0 ? 0 : row_ * builder_.input(input).width());
    return ReadNested(value, input, first, 0);
  }

  absl::Status ReadNested(Json& value, size_t input, int64_t first, size_t depth) {
    if (!IsList(value)) {
      if (depth != nesting_.size()) return Ragged();
      absl::Status status = ReadCell(value, input, first + count_++);
      if (!status.ok() && depth > 0) place_.value = count_;
      return status;
    }
    if (depth >= kMaxJsonDepth) return JsonTooDeep();
    if (depth == nesting_.size()) {
      if (count_ > 0) return Ragged();
      nesting_.push_back(kUnknown);
    }
    int64_t size = 0;
    RETURN_IF_ERROR(ForItems(value, [&](Json& item) {
      ++size;
      return ReadNested(item, input, first, depth + 1);
    }));
    if (SurelyDiffer(nesting_[depth], size)) return Ragged();
    nesting_[depth] = size;
    return absl::OkStatus();
  }

  static absl::Status Ragged() { return Invalid("the nested lists differ in length or depth"); }

  absl::Status ReadCell(Json& value, size_t input, int64_t index) {
    if (IsObject(value)) return Invalid("expected a value, but got an object");
    Cell cell;
    RETURN_IF_ERROR(document_.ReadScalar(value, value.raw_json_token(), cell));
    return builder_.Store(input, index, cell);
  }

  // Where in the row an error is. `value` counts from 1 within the column, or else within the row.
  struct Place {
    std::string_view column;
    int64_t value = 0;
  };

  const TableSchema& schema_;
  const RunControl& control_;
  TableBuilder builder_;
  JsonDocument document_;
  std::string_view list_name_;
  int64_t row_ = 0;
  Place place_;
  Shape nesting_;
  int64_t count_ = 0;

  // For records: the columns' names, their positions, and the last row that had each.
  std::vector<std::string_view> names_;
  absl::flat_hash_map<std::string_view, size_t> by_name_;
  std::vector<int64_t> last_row_;
};

}  // namespace

absl::StatusOr<JsonTable> ReadJsonTable(std::string_view text, const TableSchema& schema,
                                        const RunControl& control) {
  text = TrimmedJson(text);
  if (text.starts_with('{')) return InstanceReader(schema, control).Read(text);
  return Invalid("%s in UTF-8, or CSV with Content-Type: text/csv, but the body starts with %s",
                 kExpectedBody, Quoted(text.substr(0, 16)));
}

}  // namespace onnxd
