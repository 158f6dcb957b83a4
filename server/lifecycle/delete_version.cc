// Deleting versions: on request, and for --keep-versions. The disk's side is
// store/delete_version.cc.
#include <spdlog/spdlog.h>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/lifecycle/catalog.h"
#include "server/lifecycle/registry.h"

namespace onnxd {

absl::StatusOr<std::vector<int64_t>> Registry::Delete(std::string_view name, int64_t version) {
  ASSIGN_OR_RETURN(const Store* store, StoreToChange(name));
  LockedEntry model = catalog_->Lock(name);
  absl::StatusOr<std::vector<int64_t>> removed = store->Delete(name, version);
  if (absl::IsNotFound(removed.status()) && options_.extra_models.contains(std::string(name)) &&
      !store->layout().Locate(name).ok()) {
    removed = NotInStore(name);
  }
  if (removed.ok() && version == 0) model->set_override({});
  RETURN_IF_ERROR(SyncAndReturn(model, removed.status()));
  return removed;
}

void Registry::ApplyRetention(LockedEntry& model, const Store& store) {
  if (options_.keep_versions <= 0) return;
  const absl::StatusOr<StoredModel> stored = store.Read(model->name);
  if (!stored.ok()) return;
  const auto state = model->served.state();
  int64_t excess = std::ssize(stored->source.versions) - options_.keep_versions;
  // A trial may be rolled back, so its version does not count yet.
  if (stored->trial) --excess;
  for (const auto& [version, source] : stored->source.versions) {
    if (excess-- <= 0) break;
    // Versions that were copied in by hand, or are damaged, are never deleted automatically.
    if (state->loaded.contains(version) || version == stored->pin ||
        version == stored->trial.version || !ReadManifest(source.folder).ok() ||
        !FindDamage(source.folder, {.cancelled = &stopping_}).empty()) {
      continue;
    }
    const absl::Status status = store.Delete(model->name, version).status();
    spdlog::info("model {} version {} is past --keep-versions: {}", Quoted(model->name), version,
                 status.ok() ? "deleted" : status.message());
  }
  catalog_->Update(model).IgnoreError();
}

}  // namespace onnxd
