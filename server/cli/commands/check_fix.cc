#include "server/cli/commands/check_fix.h"

#include <filesystem>
#include <iostream>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/inspect.h"
#include "server/cli/model_files.h"
#include "server/cli/output.h"

namespace onnxd {
namespace {

namespace fs = std::filesystem;

bool IsSameFile(const Path& a, const Path& b) {
  std::error_code error;
  return fs::equivalent(a, b, error);
}

absl::Status CheckTarget(const Path& model, const std::vector<std::string>& data,
                         const Path& copy) {
  const auto is_copy = [&](const std::string& name) {
    return IsSameFile(model.parent_path() / name, copy);
  };
  if (!IsSameFile(model, copy) && std::ranges::none_of(data, is_copy)) return absl::OkStatus();
  return Invalid("--fix never overwrites its input, but %s is part of the model; name another file",
                 Quoted(copy.string()));
}

// A copy in another folder needs the external data there too. No file there is replaced, since it
// may belong to another model.
absl::Status BringData(const Path& model, const std::vector<std::string>& data, const Path& copy) {
  for (const std::string& name : data) {
    const Path from = model.parent_path() / name;
    const Path to = fs::absolute(copy).parent_path() / name;
    if (IsSameFile(from, to)) continue;
    std::error_code error;
    fs::create_directories(to.parent_path(), error);
    if (!fs::copy_file(from, to, error)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "cannot copy the external data to ", Quoted(to.string()), ": ", error.message()));
    }
  }
  return absl::OkStatus();
}

// The warnings that the copy no longer has. Places shift as nodes are added, so warnings are
// matched by their text.
FindingProtos Repaired(const FindingProtos& before, const FindingProtos& after) {
  absl::flat_hash_map<std::string, int> remaining;
  for (const v1::Finding& finding : after) ++remaining[finding.message()];
  FindingProtos repaired;
  for (const v1::Finding& finding : before) {
    if (remaining[finding.message()]-- <= 0) *repaired.Add() = finding;
  }
  return repaired;
}

}  // namespace

int WriteRepairedCopy(const std::string& model, const std::string& copy, bool all, bool json) {
  if (!IsFile(model)) {
    return Fail(IsFolder(model)
                    ? Invalid("--fix takes an .onnx file, but %s is a folder", Quoted(model))
                    : NoSuchFile(model),
                kExitUsage, json);
  }
  const std::vector<std::string> data = ExternalFiles(model);
  absl::Status status = CheckTarget(model, data, copy);
  if (!status.ok()) return Fail(status, kExitUsage, json);

  const RepairResult result = Repair(model);
  const ReportView view = {.subject = model, .all_findings = all};
  if (result.report.verdict() == Verdict::kRejected) {
    std::cerr << "onnxd: no copy is written, since the model has faults with no safe reading\n";
    return PrintResult(result.report, view, json);
  }
  status = BringData(model, data, copy);
  if (status.ok()) status = WriteFile(copy, result.bytes);
  if (!status.ok()) return Fail(status, kExitRefused, json);

  const v1::Report report = ToProto(result.report);
  const FindingProtos remaining = ToProto(Check(copy).findings);
  const FindingProtos repaired = Repaired(report.findings(), remaining);
  if (json) {
    JsonWriter writer;
    WriteReportMembers(report, writer.BeginObject());
    writer.Key("copy").String(copy);
    WriteFindings(repaired, writer.Key("repaired"));
    WriteFindings(remaining, writer.Key("remaining"));
    PrintLine(writer.EndObject().text());
    return 0;
  }
  std::cout << Printable(model) << " " << VerdictText(report.findings()) << ". Wrote "
            << Printable(copy) << " with " << Counted(std::ssize(repaired), "repair") << ".\n"
            << FindingsText(repaired, all);
  if (!remaining.empty()) {
    std::cout << "\nThese remain, since only a new export can fix them:\n"
              << FindingsText(remaining, all);
  }
  return 0;
}

}  // namespace onnxd
