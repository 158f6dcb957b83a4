// Reads a CSV file with a header, as spreadsheets save it. docs/tables.md lists the forms.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"
#include "server/processors/records/table.h"

namespace onnxd {

// Errors give the row as a spreadsheet numbers it, and the column.
absl::StatusOr<Table> ReadCsvTable(std::string_view bytes, const TableSchema& schema,
                                   const RunControl& control);

}  // namespace onnxd
