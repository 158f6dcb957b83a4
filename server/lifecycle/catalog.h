// Every model that the registry knows, and what is loaded of each.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/lifecycle/model_index.h"
#include "server/lifecycle/registry_options.h"
#include "server/lifecycle/version_set.h"
#include "server/store/repositories.h"

namespace onnxd {

// The config or folder that a Load call supplied in place of the model's own.
struct Override {
  std::optional<std::string> config_json;
  std::shared_ptr<StagingFolder> files;
};

class CatalogEntry {
 public:
  CatalogEntry(std::string name, const VersionLoader& loader, const std::atomic<bool>& stopping,
               std::shared_ptr<Shadows> shadows, bool wanted)
      : name(std::move(name)),
        served(this->name, loader, stopping, std::move(shadows)),
        wanted(wanted) {}

  Override override() const;
  void set_override(Override value);

  const std::string name;
  VersionSet served;
  // Whether the model should be loaded.
  std::atomic<bool> wanted;
  // Whether it is wanted only because an ensemble needed it.
  std::atomic<bool> brought = false;

 private:
  friend class Catalog;

  // The per-model lock. A LockedEntry holds it across calls, which Clang's thread-safety analysis
  // cannot follow.
  absl::Mutex change_mutex_;
  // Set, under that lock, once the entry has left the catalog.
  bool forgotten_ = false;
  mutable absl::Mutex override_mutex_;
  Override override_ ABSL_GUARDED_BY(override_mutex_);
};

// An entry with its per-model lock, which every change to the model needs. Lookups do not.
struct LockedEntry {
  std::shared_ptr<CatalogEntry> entry;
  std::unique_lock<absl::Mutex> lock;

  CatalogEntry* operator->() const { return entry.get(); }
};

// Thread-safe. The const methods never wait for a load.
class Catalog {
 public:
  // The arguments must outlive the catalog.
  Catalog(const RegistryOptions& options, const Repositories& repositories,
          const VersionLoader& loader, const std::atomic<bool>& stopping,
          std::shared_ptr<Shadows> shadows);

  // Locks the model's entry, creating it if needed. If `wait` is false and the lock is taken, the
  // result is empty.
  LockedEntry Lock(std::string_view name, bool wait = true);

  // Syncs the model with the disk, and drops its entry if it is no longer there. Returns errors in
  // reading the store, but not load failures.
  absl::Status Update(LockedEntry& model, VersionSet::UpdateOptions options = {});

  absl::StatusOr<StoredModel> Read(std::string_view name, const Override& override = {}) const;
  // Read, with the override that is in force.
  absl::StatusOr<StoredModel> ReadAsServed(std::string_view name) const;

  // The names of the models on disk and of the models in the catalog.
  std::vector<std::string> Names() const;
  // The names of the models whose failed load is due for a retry, and of the ensembles whose
  // members have changed.
  std::vector<std::string> NamesToRetry() const;
  // Updates those ensembles. The caller must hold no per-model lock.
  void UpdateEnsembles();

  // These lookups behave like the Registry methods of the same names.
  absl::StatusOr<ModelVersionPtr> Find(std::string_view name, int64_t version) const;
  std::vector<ModelVersionPtr> Loaded(std::string_view name) const;
  bool AllReady() const;
  bool AnyLoadFailing() const;
  bool ChangedOnDisk(std::string_view name) const;
  std::vector<IndexEntry> Index(std::string_view name) const;

 private:
  std::shared_ptr<CatalogEntry> Lookup(std::string_view name) const;
  std::vector<std::shared_ptr<CatalogEntry>> Entries() const;
  absl::StatusOr<ModelVersionPtr> FindUncached(std::string_view name, int64_t version) const;
  // For a message about an unknown name: a few of the models that are loaded.
  std::string SomeLoadedNames() const;

  const RegistryOptions& options_;
  const Repositories& repositories_;
  const VersionLoader& loader_;
  const std::atomic<bool>& stopping_;
  const std::shared_ptr<Shadows> shadows_;

  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<CatalogEntry>, std::less<>> entries_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
