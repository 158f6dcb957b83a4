#include "server/lifecycle/model_index.h"

#include <set>

#include "server/lifecycle/version_set.h"
#include "server/lifecycle/version_slot.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

using State = VersionSet::State;

IndexEntry Describe(const std::string& name, int64_t version, const State& state, int64_t loading) {
  IndexEntry entry{.name = name, .version = version, .reason = "unloaded"};
  if (const auto loaded = state.loaded.find(version); loaded != state.loaded.end()) {
    entry.state = ModelState::kReady;
    entry.reason = IsResident(*loaded->second.version) ? "" : "on demand";
    if (state.trial != nullptr && state.trial->plan().version == version) entry.trial = state.trial;
    entry.active = version == state.active;
    entry.findings = loaded->second.version->report.findings;
  } else if (version != 0 && version == loading) {
    entry.state = ModelState::kLoading;
    entry.reason.clear();
    return entry;
  }
  auto failure = state.failures.find(version);
  if (failure == state.failures.end()) failure = state.failures.find(0);
  if (failure != state.failures.end()) {
    entry.findings = failure->second.findings;
    entry.reason = ErrorSummary(entry.findings);
  }
  return entry;
}

}  // namespace

std::string_view ModelStateName(ModelState state) {
  return state == ModelState::kReady     ? "READY"
         : state == ModelState::kLoading ? "LOADING"
                                         : "UNAVAILABLE";
}

void AddToIndex(const std::string& name, const StoredModel& stored, const VersionSet* served,
                std::vector<IndexEntry>& index) {
  const int64_t loading = served != nullptr ? served->loading() : 0;
  const auto state = served != nullptr ? served->state() : std::make_shared<const State>();
  std::set<int64_t> versions;
  for (const auto& [version, source] : stored.source.versions) versions.insert(version);
  for (const auto& [version, loaded] : state->loaded) versions.insert(version);
  if (versions.empty() && (!stored.source.name.empty() || !state->failures.empty())) {
    versions.insert(0);
  }
  for (const int64_t version : versions) {
    IndexEntry& described = index.emplace_back(Describe(name, version, *state, loading));
    const auto source = stored.source.versions.find(version);
    if (source == stored.source.versions.end()) continue;
    const VersionSize size = SizeOf(source->second);
    described.pinned = version == stored.pin;
    described.bytes = size.bytes;
    described.modified = size.modified;
    described.sha256 =
        ReadManifest(source->second.folder).value_or(Manifest{})[std::string(kModelFile)];
  }
}

}  // namespace onnxd
