#include "server/lifecycle/version_policy.h"

#include <algorithm>
#include <ranges>

namespace onnxd {

void SelectVersions(const ModelFolder& model, const VersionPolicy& policy, int64_t pin,
                    absl::FunctionRef<bool(int64_t)> take) {
  using enum VersionPolicy::Kind;
  const bool pinned = model.versions.contains(pin);
  int64_t served = pinned && take(pin) ? 1 : 0;
  for (const auto& [version, source] : std::views::reverse(model.versions)) {
    if (version == pin) continue;
    if (policy.kind == kSpecific && std::ranges::count(policy.versions, version) == 0) continue;
    if (policy.kind == kLatest) {
      if (served >= policy.latest_count) return;
      // If the pinned version fails to load, fall back only to older ones, since the newer ones
      // were rolled back.
      if (pinned && version > pin && served == 0) continue;
    }
    if (take(version)) ++served;
  }
}

}  // namespace onnxd
