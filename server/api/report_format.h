// A report as people and programs read it, the same from the command line and from REST.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "server/api/snippets.h"
#include "server/common/json_writer.h"
#include "server/lifecycle/registry.h"

namespace onnxd {

struct ReportView {
  // What the first line calls the model: its file, or its name.
  std::string subject;
  // The name under which the snippets call it.
  std::string name;
  Endpoint endpoint;
  // For a model that was only checked: the command that has to come before the snippets.
  std::string upload_command;
  // Text only: spells out every finding, however many there are of a kind.
  bool all_findings = false;
};

// `result` is that of an upload, or of a check if it has no version.
std::string ReportText(const UploadResult& result, const ReportView& view);
// The same as JSON, into an open object.
void WriteResultMembers(const UploadResult& result, const ReportView& view, JsonWriter& json);

// The parts of those. "runs with 2 warnings", "is rejected for 1 problem".
std::string VerdictText(const Report& report);
// Errors first, grouped by code, and each line indented.
std::string FindingsText(std::span<const Finding> findings, bool all);
void WriteFindings(std::span<const Finding> findings, JsonWriter& json);
// "verdict", "findings", "groups" and "summary", into an open object.
void WriteReportMembers(const Report& report, JsonWriter& json);

// The answers to the other admin calls.
std::string IndexJson(std::span<const IndexEntry> index);
std::string DeletionJson(std::string_view name, std::span<const int64_t> versions);
std::string RollbackJson(std::string_view name, int64_t version, bool pinned);

}  // namespace onnxd
