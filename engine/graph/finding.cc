#include "engine/graph/finding.h"

#include "absl/strings/str_cat.h"

namespace onnxd {

std::string Finding::ToString() const {
  return absl::StrCat(place, ": ", message, advice.empty() ? "" : ". ", advice);
}

std::string_view SeverityName(Severity severity) {
  return severity == Severity::kWarning ? "warning" : "error";
}

}  // namespace onnxd
