#include "server/store/findings.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "server/store/files.h"

namespace onnxd {

FileFindings::FileFindings(std::string_view file, std::vector<Finding>& list)
    : place_(absl::StrCat("file ", Quoted(file))), list_(&list) {}

void FileFindings::Error(std::string_view code, std::string_view message, std::string_view advice) {
  list_->push_back({.code = std::string(code),
                    .place = place_,
                    .message = Printable(message),
                    .advice = Printable(advice)});
}

void FileFindings::Warning(std::string_view code, std::string_view message,
                           std::string_view advice) {
  Error(code, message, advice);
  list_->back().severity = Severity::kWarning;
}

void FileFindings::Fail(std::string_view code, const absl::Status& status,
                        std::string_view advice) {
  if (IsIoError(status)) return Error("store-unreadable", status.message());
  Error(code, status.message(), advice);
}

bool HasErrors(std::span<const Finding> findings) {
  return std::ranges::any_of(findings,
                             [](const Finding& each) { return each.severity == Severity::kError; });
}

std::string ErrorSummary(std::span<const Finding> findings) {
  // gRPC clients drop a status that is longer than a few kilobytes.
  constexpr size_t kEnough = 1500;
  std::string text;
  int64_t left_out = 0;
  for (const Finding& finding : findings) {
    if (finding.severity != Severity::kError) continue;
    if (text.size() > kEnough) {
      ++left_out;
    } else {
      absl::StrAppend(&text, text.empty() ? "" : "; ", finding.ToString());
    }
  }
  if (left_out > 0) absl::StrAppend(&text, "; and ", left_out, " more");
  return text;
}

}  // namespace onnxd
