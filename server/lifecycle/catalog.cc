#include "server/lifecycle/catalog.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

using State = VersionSet::State;

std::string WhyNotLoaded(const State& state, int64_t version) {
  if (state.loading != 0 && (version == 0 || version == state.loading)) return "it is loading";
  for (const auto& [number, failure] : std::views::reverse(state.failures)) {
    if (version == 0 || number == version) {
      return absl::StrCat("it did not load: ", ErrorSummary(failure.findings));
    }
  }
  if (state.active == 0) return "it is unloaded";
  return absl::StrCat("version ", state.active, " is active, and its policy leaves this one out");
}

IndexEntry Describe(const std::string& name, int64_t version, const State& state) {
  IndexEntry entry{.name = name, .version = version, .reason = "unloaded"};
  if (const auto loaded = state.loaded.find(version); loaded != state.loaded.end()) {
    entry.state = ModelState::kReady;
    entry.reason.clear();
    entry.active = version == state.active;
    entry.findings = loaded->second.version->report.findings;
  } else if (version != 0 && version == state.loading) {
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

Override Catalog::Entry::override() const {
  const std::lock_guard lock(override_mutex_);
  return override_;
}

void Catalog::Entry::set_override(Override value) {
  const std::lock_guard lock(override_mutex_);
  std::swap(override_, value);
}

Catalog::Catalog(const RegistryOptions& options, const Store& store, const VersionLoader& loader,
                 const RegistryHooks& hooks)
    : options_(options), store_(store), loader_(loader), hooks_(hooks) {}

std::shared_ptr<Catalog::Entry> Catalog::Lookup(std::string_view name) const {
  const std::shared_lock lock(mutex_);
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Catalog::Entry>> Catalog::Entries() const {
  const std::shared_lock lock(mutex_);
  const auto entries = std::views::values(entries_);
  return {entries.begin(), entries.end()};
}

Catalog::Turn Catalog::TakeTurn(std::string_view name, bool wait) {
  while (true) {
    Turn turn{.entry = Lookup(name)};
    if (turn.entry == nullptr) {
      const bool wanted = options_.control_mode != ControlMode::kExplicit;
      auto fresh = std::make_shared<Entry>(std::string(name), loader_, hooks_, wanted);
      const std::lock_guard lock(mutex_);
      turn.entry = entries_.emplace(name, std::move(fresh)).first->second;
    }
    turn.lock = std::unique_lock(turn->turn_, std::defer_lock);
    if (wait) {
      turn.lock.lock();
    } else if (!turn.lock.try_lock()) {
      return {};
    }
    if (!turn->forgotten_) return turn;
  }
}

absl::Status Catalog::Update(Turn& turn, VersionSet::Extras extras) {
  const absl::StatusOr<StoredModel> stored = Read(turn->name, turn->override());
  if (absl::IsNotFound(stored.status())) {
    turn->served.Clear({});
    if (!std::exchange(turn->forgotten_, true)) {
      const std::lock_guard lock(mutex_);
      entries_.erase(turn->name);
    }
  } else if (!turn->wanted) {
    turn->served.Clear(stored.value_or(StoredModel{}));
  } else if (!stored.ok()) {
    turn->served.NoteUnreadable(stored.status());
  } else {
    turn->served.Update(*stored, std::move(extras));
  }
  return stored.status();
}

absl::StatusOr<StoredModel> Catalog::Read(std::string_view name, const Override& override) const {
  const auto extra = options_.extra_models.find(std::string(name));
  absl::StatusOr<StoredModel> stored = override.files ? StoredModel{} : store_.Read(name);
  if (override.files != nullptr) {
    ASSIGN_OR_RETURN(stored->source, ReadModelFolder(name, override.files->path()));
  } else if (absl::IsNotFound(stored.status()) && extra != options_.extra_models.end()) {
    ASSIGN_OR_RETURN(stored.emplace().source, ReadModelAt(name, extra->second));
  }
  if (stored.ok()) stored->config_json = override.config_json;
  return stored;
}

std::vector<std::string> Catalog::Names() const {
  const auto on_disk = store_.layout().Names().value_or(std::vector<std::string>());
  std::set<std::string> names(on_disk.begin(), on_disk.end());
  for (const auto& [name, path] : options_.extra_models) names.insert(name);
  for (const auto& entry : Entries()) names.insert(entry->name);
  return {names.begin(), names.end()};
}

absl::StatusOr<ModelVersionPtr> Catalog::Find(std::string_view name, int64_t version) const {
  const auto unknown = [&](std::string_view why) {
    return absl::NotFoundError(absl::StrCat("Request for unknown model: ", Quoted(name), " ", why));
  };
  const std::shared_ptr<Entry> entry = Lookup(name);
  if (entry == nullptr) {
    constexpr size_t kShown = 10;
    std::vector<std::string> names;
    for (const auto& other : Entries()) {
      if (other->served.state()->active == 0) continue;
      names.push_back(names.size() < kShown ? Quoted(other->name) : "...");
      if (names.size() > kShown) break;
    }
    return unknown(
        names.empty() ? "is not found; no model is loaded"
                      : absl::StrCat("is not found; this server has ", absl::StrJoin(names, ", ")));
  }
  const std::shared_ptr<const State> state = entry->served.state();
  const auto loaded = state->loaded.find(version == 0 ? state->active : version);
  if (loaded != state->loaded.end()) return loaded->second.version;
  if (version == 0) {
    return unknown(absl::StrCat("has no available versions: ", WhyNotLoaded(*state, 0)));
  }
  if (!state->stored.contains(version)) {
    return unknown(absl::StrCat(
        "version ", version, " is not found",
        state->active == 0 ? "" : absl::StrCat("; version ", state->active, " is active")));
  }
  return absl::UnavailableError(absl::StrFormat("model %s version %d is not ready: %s",
                                                Quoted(name), version,
                                                WhyNotLoaded(*state, version)));
}

std::vector<ModelVersionPtr> Catalog::Loaded(std::string_view name) const {
  std::vector<ModelVersionPtr> versions;
  for (const auto& entry : name.empty() ? Entries() : std::vector{Lookup(name)}) {
    if (entry == nullptr) continue;
    const std::shared_ptr<const State> state = entry->served.state();
    for (const auto& [number, loaded] : state->loaded) versions.push_back(loaded.version);
  }
  return versions;
}

bool Catalog::AllReady() const {
  return std::ranges::all_of(
      Entries(), [](const auto& entry) { return entry->served.state()->failures.empty(); });
}

bool Catalog::HasNews(std::string_view name) const {
  const std::shared_ptr<Entry> entry = Lookup(name);
  if (entry != nullptr && !entry->wanted) return false;
  const absl::StatusOr<StoredModel> stored = Read(name, entry ? entry->override() : Override{});
  if (!stored.ok()) return false;
  if (entry == nullptr) return true;
  const std::shared_ptr<const State> state = entry->served.state();
  return state->loading != 0 || state->pin != stored->pin ||
         !std::ranges::equal(state->stored, std::views::keys(stored->source.versions));
}

void Catalog::AddToIndex(const std::string& name, std::vector<IndexEntry>& index) const {
  const std::shared_ptr<Entry> entry = Lookup(name);
  const auto state = entry ? entry->served.state() : std::make_shared<const State>();
  const StoredModel stored =
      Read(name, entry ? entry->override() : Override{}).value_or(StoredModel{});
  std::set<int64_t> versions;
  for (const auto& [version, source] : stored.source.versions) versions.insert(version);
  for (const auto& [version, loaded] : state->loaded) versions.insert(version);
  if (versions.empty() && (!stored.source.name.empty() || !state->failures.empty())) {
    versions.insert(0);
  }
  for (const int64_t version : versions) {
    IndexEntry& described = index.emplace_back(Describe(name, version, *state));
    const auto source = stored.source.versions.find(version);
    if (source == stored.source.versions.end()) continue;
    const Stamp stamp = StampOf(source->second);
    described.pinned = version == stored.pin;
    described.bytes = stamp.bytes;
    described.modified = stamp.modified;
    described.sha256 =
        ReadManifest(source->second.folder).value_or(Manifest{})[std::string(kModelFile)];
  }
}

std::vector<IndexEntry> Catalog::Index(std::string_view name) const {
  std::vector<IndexEntry> index;
  for (const std::string& each : name.empty() ? Names() : std::vector{std::string(name)}) {
    AddToIndex(each, index);
  }
  return index;
}

}  // namespace onnxd
