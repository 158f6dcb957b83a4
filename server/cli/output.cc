#include "server/cli/output.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

// In characters, not bytes.
size_t Width(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

Flag JsonFlag(bool& json) {
  return {.names = "--json", .target = &json, .help = "Print one JSON object instead of text"};
}

int Fail(const absl::Status& status, int code, bool json) {
  std::cerr << "onnxd: " << Printable(status.message()) << "\n";
  if (json) {
    PrintLine(JsonWriter().BeginObject().Key("error").String(status.message()).EndObject().text());
  }
  return code;
}

int FailCall(const absl::Status& status, bool json) {
  const bool refused = absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
                       absl::IsFailedPrecondition(status);
  return Fail(status, refused ? kExitRefused : kExitServerFailed, json);
}

int PrintResult(const v1::UploadModelResponse& result, const ReportView& view, bool json) {
  if (json) {
    JsonWriter writer;
    WriteResultMembers(result, view, writer.BeginObject());
    PrintLine(writer.EndObject().text());
  } else {
    std::cout << ReportText(result, view);
  }
  return IsRejected(result.report()) ? kExitRefused : 0;
}

int PrintResult(const Report& report, const ReportView& view, bool json) {
  v1::UploadModelResponse result;
  *result.mutable_report() = ToProto(report);
  return PrintResult(result, view, json);
}

void PrintLine(std::string_view text) { std::cout << text << "\n"; }

void PrintTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], Width(Printable(row[i])));
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Printable(row[i]);
      line.append(cell).append(widths[i] - Width(cell) + 2, ' ');
    }
    PrintLine(absl::StripTrailingAsciiWhitespace(line));
  }
}

}  // namespace onnxd
