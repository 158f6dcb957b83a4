// What the subcommands print, and how they fail.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "server/api/report_format.h"
#include "server/cli/command.h"

namespace onnxd {

Flag JsonFlag(bool& json);

// Prints the error to standard error and, with `json`, as {"error": ...} to standard output.
// Returns `code`.
int Fail(const absl::Status& status, int code, bool json);

// Fail for a failed RPC. Returns kExitRefused if the server rejected the request, or else
// kExitServerFailed.
int FailCall(const absl::Status& status, bool json);

// Prints the result, and returns the exit code for its verdict.
int PrintResult(const v1::UploadModelResponse& result, const ReportView& view, bool json);
int PrintResult(const Report& report, const ReportView& view, bool json);

void PrintLine(std::string_view text);

// Columns as wide as their widest cell. Cells are made printable.
void PrintTable(const std::vector<std::vector<std::string>>& rows);

}  // namespace onnxd
