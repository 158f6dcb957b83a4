#include "server/lifecycle/catalog.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/member_info.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

using State = VersionSet::State;

// A per-thread cache of Find's results, valid until any model changes, so that a request takes no
// lock. The pointers are weak, so an idle thread keeps no unloaded model alive.
struct FindCache {
  const Catalog* catalog = nullptr;
  uint64_t generation = 0;
  absl::flat_hash_map<std::string, absl::flat_hash_map<int64_t, std::weak_ptr<const ModelVersion>>>
      found;
};

struct NotLoaded {
  std::string why;
  // Whether the model may still load without intervention, so that clients should retry.
  bool transient = false;
};

NotLoaded WhyNotLoaded(const State& state, int64_t loading, int64_t version) {
  if (loading != 0 && (version == 0 || version == loading)) return {"it is loading", true};
  const auto concerns = [&](const auto& failure) {
    return version == 0 || failure.first == version;
  };
  auto failures = state.failures | std::views::reverse | std::views::filter(concerns);
  if (!failures.empty()) {
    return {absl::StrCat("it did not load: ", ErrorSummary(failures.front().second.findings)),
            std::ranges::any_of(failures,
                                [](const auto& each) { return each.second.retry.transient(); })};
  }
  if (state.active == 0) return {"it is unloaded"};
  return {absl::StrCat("version ", state.active, " is active, and its policy leaves this one out")};
}

bool IsRetryDue(const State& state) {
  return std::ranges::any_of(state.failures,
                             [](const auto& failure) { return failure.second.retry.IsDue(); });
}

bool MembersChanged(const State& state) {
  const auto changed = [](const auto& version) {
    return version.second.origin != nullptr && version.second.origin->files.DependencyChanged();
  };
  return std::ranges::any_of(state.loaded, changed) || std::ranges::any_of(state.failures, changed);
}

}  // namespace

Override CatalogEntry::override() const {
  const absl::MutexLock lock(override_mutex_);
  return override_;
}

void CatalogEntry::set_override(Override value) {
  const absl::MutexLock lock(override_mutex_);
  std::swap(override_, value);
}

Catalog::Catalog(const RegistryOptions& options, const Repositories& repositories,
                 const VersionLoader& loader, const std::atomic<bool>& stopping,
                 std::shared_ptr<Shadows> shadows)
    : options_(options),
      repositories_(repositories),
      loader_(loader),
      stopping_(stopping),
      shadows_(std::move(shadows)) {}

std::shared_ptr<CatalogEntry> Catalog::Lookup(std::string_view name) const {
  const absl::ReaderMutexLock lock(mutex_);
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<CatalogEntry>> Catalog::Entries() const {
  const absl::ReaderMutexLock lock(mutex_);
  const auto entries = std::views::values(entries_);
  return {entries.begin(), entries.end()};
}

LockedEntry Catalog::Lock(std::string_view name, bool wait) {
  while (true) {
    LockedEntry model{.entry = Lookup(name)};
    if (model.entry == nullptr) {
      const bool wanted = options_.control_mode != ControlMode::kExplicit;
      auto fresh =
          std::make_shared<CatalogEntry>(std::string(name), loader_, stopping_, shadows_, wanted);
      const absl::MutexLock lock(mutex_);
      model.entry = entries_.emplace(name, std::move(fresh)).first->second;
    }
    model.lock = std::unique_lock(model->change_mutex_, std::defer_lock);
    if (wait) {
      model.lock.lock();
    } else if (!model.lock.try_lock()) {
      return {};
    }
    if (!model->forgotten_) return model;
  }
}

absl::Status Catalog::Update(LockedEntry& model, VersionSet::UpdateOptions options) {
  const absl::StatusOr<StoredModel> stored = Read(model->name, model->override());
  if (absl::IsNotFound(stored.status())) {
    model->served.Clear({});
    if (!std::exchange(model->forgotten_, true)) {
      const absl::MutexLock lock(mutex_);
      entries_.erase(model->name);
    }
  } else if (!model->wanted) {
    model->served.Clear(stored.value_or(StoredModel{}));
  } else if (!stored.ok()) {
    model->served.NoteUnreadable(stored.status());
  } else {
    model->served.Update(*stored, std::move(options));
  }
  return stored.status();
}

absl::StatusOr<StoredModel> Catalog::Read(std::string_view name, const Override& override) const {
  const auto extra = options_.extra_models.find(std::string(name));
  absl::StatusOr<StoredModel> stored = override.files ? StoredModel{} : repositories_.Read(name);
  if (override.files != nullptr) {
    // The override's files are staged in the repository, so they are unavailable whenever the
    // repository is.
    ASSIGN_OR_RETURN(const FileInfo staged, Stat(override.files->path()));
    if (!staged.is_folder()) return absl::UnavailableError("its staged files are out of reach");
    ASSIGN_OR_RETURN(stored->source, ReadModelFolder(name, override.files->path()));
  } else if (absl::IsNotFound(stored.status()) && extra != options_.extra_models.end()) {
    ASSIGN_OR_RETURN(stored.emplace().source, ReadModelAt(name, extra->second));
  }
  if (stored.ok()) stored->config_json = override.config_json;
  return stored;
}

absl::StatusOr<StoredModel> Catalog::ReadAsServed(std::string_view name) const {
  const std::shared_ptr<CatalogEntry> entry = Lookup(name);
  return Read(name, entry ? entry->override() : Override{});
}

std::vector<std::string> Catalog::Names() const {
  const std::vector<std::string> on_disk = repositories_.Names();
  std::set<std::string> names(on_disk.begin(), on_disk.end());
  for (const auto& [name, path] : options_.extra_models) names.insert(name);
  for (const auto& entry : Entries()) names.insert(entry->name);
  return {names.begin(), names.end()};
}

std::vector<std::string> Catalog::NamesToRetry() const {
  std::vector<std::string> names;
  for (const auto& entry : Entries()) {
    const std::shared_ptr<const State> state = entry->served.state();
    if (IsRetryDue(*state) || MembersChanged(*state)) names.push_back(entry->name);
  }
  return names;
}

void Catalog::UpdateEnsembles() {
  // Each round may change the members of the ensembles one level up.
  bool any = true;
  for (int round = 0; any && round < kMaxEnsembleDepth; ++round) {
    any = false;
    for (const auto& entry : Entries()) {
      if (!MembersChanged(*entry->served.state())) continue;
      LockedEntry ensemble = Lock(entry->name);
      Update(ensemble).IgnoreError();
      any = true;
    }
  }
}

absl::StatusOr<ModelVersionPtr> Catalog::Find(std::string_view name, int64_t version) const {
  thread_local FindCache cache;
  // Read before the lookup, so that a change during it makes the result stale.
  const uint64_t generation = VersionSet::Generation();
  if (cache.catalog != this || cache.generation != generation) cache = {this, generation};
  if (const auto versions = cache.found.find(name); versions != cache.found.end()) {
    if (const auto cached = versions->second.find(version); cached != versions->second.end()) {
      if (ModelVersionPtr model = cached->second.lock()) return model;
    }
  }
  absl::StatusOr<ModelVersionPtr> model = FindUncached(name, version);
  if (model.ok()) cache.found[name][version] = *model;
  return model;
}

absl::StatusOr<ModelVersionPtr> Catalog::FindUncached(std::string_view name,
                                                      int64_t version) const {
  const auto unknown = [&](std::string_view why) {
    return absl::NotFoundError(absl::StrCat("Request for unknown model: ", Quoted(name), " ", why));
  };
  const std::shared_ptr<CatalogEntry> entry = Lookup(name);
  if (entry == nullptr) return unknown("is not found; " + SomeLoadedNames());
  // Read this first, since a load publishes its state before it clears loading().
  const int64_t loading = entry->served.loading();
  const std::shared_ptr<const State> state = entry->served.state();
  const auto loaded = state->loaded.find(version == 0 ? state->active : version);
  if (loaded != state->loaded.end()) return loaded->second.version;

  // While the model's folder cannot be read, nobody knows which versions it has.
  const auto unreadable = state->failures.find(0);
  const bool in_doubt = unreadable != state->failures.end() && unreadable->second.retry.transient();
  const bool stored = state->stored.contains(version);
  if (version != 0 && !stored && !in_doubt) {
    return unknown(absl::StrCat(
        "version ", version, " is not found",
        state->active == 0 ? "" : absl::StrCat("; version ", state->active, " is active")));
  }
  const auto [why, transient] = WhyNotLoaded(*state, loading, stored ? version : 0);
  if (version == 0 && !transient) return unknown(absl::StrCat("has no available versions: ", why));
  return absl::UnavailableError(absl::StrCat("model ", Quoted(name),
                                             version == 0 ? "" : absl::StrCat(" version ", version),
                                             " is not ready: ", why));
}

std::string Catalog::SomeLoadedNames() const {
  constexpr size_t kShown = 10;
  std::vector<std::string> names;
  const absl::ReaderMutexLock lock(mutex_);
  for (const auto& [name, entry] : entries_) {
    if (entry->served.state()->active == 0) continue;
    names.push_back(names.size() < kShown ? Quoted(name) : "...");
    if (names.size() > kShown) break;
  }
  return names.empty() ? "no model is loaded" : "this server has " + absl::StrJoin(names, ", ");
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
  return std::ranges::all_of(Entries(), [](const auto& entry) {
    const std::shared_ptr<const State> state = entry->served.state();
    // Replicas share their store, so failing readiness on a store outage would take all of them out
    // of service.
    return std::ranges::all_of(state->failures, [&](const auto& failure) {
      return state->active != 0 && failure.second.retry.transient();
    });
  });
}

bool Catalog::AnyLoadFailing() const {
  return std::ranges::any_of(
      Entries(), [](const auto& entry) { return !entry->served.state()->failures.empty(); });
}

bool Catalog::ChangedOnDisk(std::string_view name) const {
  const std::shared_ptr<CatalogEntry> entry = Lookup(name);
  if (entry != nullptr && !entry->wanted) return false;
  if (entry != nullptr && entry->served.loading() != 0) return true;
  const absl::StatusOr<StoredModel> stored = Read(name, entry ? entry->override() : Override{});
  if (!stored.ok()) return false;
  if (entry == nullptr) return true;
  const std::shared_ptr<const State> state = entry->served.state();
  // In on-demand mode, some failed loads are retried only for a client.
  const bool retry = loader_.residency() != nullptr && IsRetryDue(*state);
  return retry || MembersChanged(*state) || entry->served.loading() != 0 ||
         state->pin != stored->pin || state->trial_plan != stored->trial ||
         !std::ranges::equal(state->stored, std::views::keys(stored->source.versions));
}

std::vector<IndexEntry> Catalog::Index(std::string_view name) const {
  std::vector<IndexEntry> index;
  for (const std::string& each : name.empty() ? Names() : std::vector{std::string(name)}) {
    const std::shared_ptr<CatalogEntry> entry = Lookup(each);
    const StoredModel stored =
        Read(each, entry ? entry->override() : Override{}).value_or(StoredModel{});
    AddToIndex(each, stored, entry ? &entry->served : nullptr, index);
  }
  return index;
}

}  // namespace onnxd
