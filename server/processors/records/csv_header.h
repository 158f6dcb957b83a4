// Matches the columns of a CSV header with a model's inputs.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/processors/records/table.h"

namespace onnxd {

// Where the values of one column go.
struct ColumnTarget {
  // The column's position in the file.
  size_t column = 0;
  size_t input = 0;
  // Its position among the values that a row has for that input.
  int64_t offset = 0;
};

// Matches by name where the model has a name for each column, and otherwise by position. Columns
// without a name, such as the index that pandas writes, are always left out.
absl::StatusOr<std::vector<ColumnTarget>> MatchHeader(std::span<const std::string> header,
                                                      const TableSchema& schema);

}  // namespace onnxd
