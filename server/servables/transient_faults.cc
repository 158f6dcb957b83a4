#include "server/servables/transient_faults.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "server/store/findings.h"

namespace onnxd {

bool IsMemoryShortage(std::string_view message) {
  // Matches the error messages of engine/base/memory.cc and engine/base/guarded.h.
  return absl::StrContains(message, " allows are in use") ||
         absl::StrContains(message, "the system refused ") ||
         absl::StrContains(message, "the system ran out of memory");
}

bool HasMemoryShortage(std::span<const Finding> findings) {
  return std::ranges::any_of(findings, [](const Finding& finding) {
    return finding.severity == Severity::kError && IsMemoryShortage(finding.message);
  });
}

bool AreTransient(std::span<const Finding> findings) {
  return HasErrors(findings) && std::ranges::all_of(findings, [](const Finding& finding) {
           return finding.severity != Severity::kError || finding.code == "file-unreadable" ||
                  finding.code == "store-unreadable" || finding.code == "load-cancelled" ||
                  IsMemoryShortage(finding.message);
         });
}

}  // namespace onnxd
