// Rollbacks and promotions: pinning a version, and taking the pin away.
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/lifecycle/catalog.h"
#include "server/lifecycle/registry.h"
#include "server/lifecycle/version_policy.h"
#include "server/lifecycle/version_slot.h"

namespace onnxd {
namespace {

// Whether the version would be the active one if there were no pin.
bool LeadsUnpinned(const VersionLoader& loader, const ModelFolder& model, int64_t version) {
  const absl::StatusOr<VersionPolicy> policy =
      loader.ReadPolicy({.model = model, .version = PolicyVersion(model, /*pin=*/0)});
  if (!policy.ok()) return false;
  int64_t first = 0;
  SelectVersions(model, *policy, /*pin=*/0, [&](int64_t each) {
    if (first == 0) first = each;
    return true;
  });
  return first == version;
}

}  // namespace

absl::StatusOr<int64_t> Registry::Pin(std::string_view name, int64_t version) {
  return ChangePin(name, [&](const StoredModel& stored, int64_t active) -> absl::StatusOr<int64_t> {
    if (version != 0) {
      RETURN_IF_ERROR(CheckHasVersion(stored.source, version));
      return version;
    }
    if (stored.trial) return stored.pin;
    const auto& versions = stored.source.versions;
    if (active == 0 && !versions.empty()) active = versions.rbegin()->first;
    const auto after = versions.lower_bound(active);
    if (after != versions.begin()) return std::prev(after)->first;
    return absl::FailedPreconditionError(
        absl::StrFormat("model %s has no version before %d", Quoted(name), active));
  });
}

absl::StatusOr<int64_t> Registry::Unpin(std::string_view name) {
  return ChangePin(name, [](const StoredModel&, int64_t) { return 0; });
}

absl::StatusOr<int64_t> Registry::Promote(std::string_view name) {
  const auto choose = [&](const StoredModel& stored, int64_t) -> absl::StatusOr<int64_t> {
    if (stored.trial) return stored.trial.version;
    return absl::FailedPreconditionError(
        absl::StrFormat("model %s has no canary or shadow to promote", Quoted(name)));
  };
  return ChangePin(name, choose, /*promote=*/true);
}

absl::StatusOr<int64_t> Registry::ChangePin(
    std::string_view name,
    absl::FunctionRef<absl::StatusOr<int64_t>(const StoredModel&, int64_t active)> choose,
    bool promote) {
  ASSIGN_OR_RETURN(const Store* store, StoreToChange(name));
  LockedEntry model = catalog_->Lock(name);
  // Another replica may have changed which version is active.
  RETURN_IF_ERROR(SyncOrNotFound(model));
  ASSIGN_OR_RETURN(const StoredModel stored, catalog_->Read(name));
  if (!stored.source.in_store) return NotInStore(name);
  const auto before = model->served.state();
  ASSIGN_OR_RETURN(const int64_t version, choose(stored, before->active));
  VersionSet::UpdateOptions update;
  const auto loaded = before->loaded.find(version);
  if (version != 0 && (loaded == before->loaded.end() || !IsDescribed(*loaded->second.version))) {
    update.prepared = loader_->Load({.model = stored.source,
                                     .version = version,
                                     .stats = model->served.StatsOf(version),
                                     .control = {.cancelled = &stopping_}});
    if (update.prepared->servable == nullptr) {
      return MakeLoadError(name, version, update.prepared->report.findings,
                           absl::StatusCode::kFailedPrecondition);
    }
    if (residency_ != nullptr) update.prepared->servable = DescriptionOf(update.prepared->servable);
  }
  const int64_t pin = promote && LeadsUnpinned(*loader_, stored.source, version) ? 0 : version;
  const absl::Status status =
      stored.trial ? store->EndTrial(name, stored.trial, pin) : store->SetPin(name, pin);
  if (!status.ok()) return SyncAndReturn(model, status);
  model->wanted = true;
  model->set_override({});
  RETURN_IF_ERROR(catalog_->Update(model, std::move(update)));
  const auto after = model->served.state();
  // Acknowledge a rollback only if it took effect. It has not if the config could not be read.
  if (after->active == 0 || after->pin != pin) RETURN_IF_ERROR(LastLoadStatus(model));
  if (promote) ApplyRetention(model, *store);
  return after->active;
}

}  // namespace onnxd
