// Prints a report as text or JSON. The command line and REST give the same output.
#pragma once

#include <string>

#include "server/api/report_proto.h"
#include "server/api/snippets.h"
#include "server/common/json_writer.h"

namespace onnxd {

struct ReportView {
  // What the first line calls the model: its file, or its name.
  std::string subject;
  // The model name that the example snippets use.
  std::string name;
  Endpoint endpoint;
  // For a model that was only checked: the command that has to come before the snippets.
  std::string upload_command;
  // Text only: lists every finding, however many have the same code.
  bool all_findings = false;
};

// `result` is that of an upload, or of a check if it has no version.
std::string ReportText(const v1::UploadModelResponse& result, const ReportView& view);
// Writes the same content as ReportText, as members of an open JSON object.
void WriteResultMembers(const v1::UploadModelResponse& result, const ReportView& view,
                        JsonWriter& json);

// The verdict as a phrase: "runs with 2 warnings", "is rejected for 1 problem".
std::string VerdictText(const FindingProtos& findings);
// Errors first, grouped by code, and each line indented.
std::string FindingsText(const FindingProtos& findings, bool all);
void WriteFindings(const FindingProtos& findings, JsonWriter& json);
// "verdict", "findings", "groups" and "summary", into an open object.
void WriteReportMembers(const v1::Report& report, JsonWriter& json);

}  // namespace onnxd
