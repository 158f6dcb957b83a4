// Reads {"instances": [...]}, the body of KServe's and TensorFlow Serving's predict call.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"
#include "server/processors/records/table.h"

namespace onnxd {

struct JsonTable {
  Table table;
  // The member "parameters", unparsed. Empty if there is none.
  std::string_view parameters;
};

// An instance is a record with named columns, or values by position: one value, a list, or nested
// lists. As in KServe, "inputs" may stand for "instances". kJsonPadding must follow `text`.
absl::StatusOr<JsonTable> ReadJsonTable(std::string_view text, const TableSchema& schema,
                                        const RunControl& control);

}  // namespace onnxd
