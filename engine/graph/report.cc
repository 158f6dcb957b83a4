#include "engine/graph/report.h"

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"

namespace onnxd {

std::string ValueSpec::TypeString() const {
  std::string text = absl::StrCat(kind == ValueKind::kSequence ? "sequence of " : "", dtype);
  if (!has_rank) return text;
  text += '[';
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i > 0) text += ',';
    if (IsKnown(shape[i])) {
      absl::StrAppend(&text, shape[i]);
    } else {
      text += i < dim_names.size() && !dim_names[i].empty() ? Printable(dim_names[i]) : "?";
    }
  }
  return text + ']';
}

std::string_view VerdictName(Verdict verdict) {
  if (verdict == Verdict::kRuns) return "runs";
  return verdict == Verdict::kRunsWithWarning ? "runs_with_warning" : "rejected";
}

Verdict Report::verdict() const {
  for (const Finding& finding : findings) {
    if (finding.severity == Severity::kError) return Verdict::kRejected;
  }
  return findings.empty() ? Verdict::kRuns : Verdict::kRunsWithWarning;
}

}  // namespace onnxd
