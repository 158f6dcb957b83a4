#include "engine/import/finding_log.h"

#include "absl/strings/str_cat.h"
#include "engine/base/setting_names.h"
#include "engine/base/text.h"

namespace onnxd {

Place Place::Part(std::string_view part_text, std::string_view field, int index) const {
  Place part = {text, absl::StrCat(path, path.empty() ? "" : ".", field)};
  if (!part_text.empty()) absl::StrAppend(&part.text, text.empty() ? "" : ", ", part_text);
  if (index >= 0) absl::StrAppend(&part.path, "[", index, "]");
  return part;
}

void FindingLog::Error(std::string_view code, const Place& place, std::string_view message,
                       std::string_view advice) {
  Add({Severity::kError, std::string(code), place.text, place.path, Printable(message),
       Printable(advice)});
}

void FindingLog::Warn(std::string_view code, const Place& place, std::string_view message,
                      std::string_view reading) {
  Add({Severity::kWarning, std::string(code), place.text, place.path, Printable(message),
       Printable(reading)});
}

void FindingLog::Fail(std::string_view code, const Place& place, const absl::Status& status) {
  if (absl::IsDeadlineExceeded(status)) {
    return Error("limit-folding-time", place,
                 absl::StrCat("computing the model's constants takes longer than ",
                              SettingName(Setting::kMaxFoldingSeconds), " allows"));
  }
  if (absl::IsUnimplemented(status)) code = "unsupported-feature";
  if (absl::IsResourceExhausted(status)) code = "limit-memory";
  Error(code, place, status.message());
}

void FindingLog::Add(Finding finding) {
  // Far more than anyone reads, and it keeps a report within a message's size.
  constexpr size_t kMostFindings = 10'000;
  const bool first_error = finding.severity == Severity::kError && !refused_;
  refused_ |= first_error;
  if (findings_.size() >= kMostFindings && !first_error) return;
  if (seen_.insert(finding.path + finding.message).second) findings_.push_back(std::move(finding));
}

bool CheckRank(std::string_view subject, int64_t rank, const ModelLimits& limits,
               const Place& place, FindingLog& log) {
  if (rank <= limits.max_rank) return true;
  log.Error("limit-rank", place,
            absl::StrCat(subject, " has ", rank, " axes, but ", SettingName(Setting::kMaxRank),
                         " is ", limits.max_rank));
  return false;
}

}  // namespace onnxd
