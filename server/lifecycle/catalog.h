#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <vector>

#include "server/lifecycle/version_set.h"
#include "server/store/store.h"

namespace onnxd {

// What a Load call put in the place of the model's config or folder.
struct Override {
  std::optional<std::string> config_json;
  std::shared_ptr<StagingFolder> files;
};

// Every model that the registry knows, and what the store holds for each. Thread-safe.
class Catalog {
 public:
  class Entry {
   public:
    Entry(std::string name, const VersionLoader& loader, const RegistryHooks& hooks, bool wanted)
        : name(std::move(name)), served(this->name, loader, hooks), wanted(wanted) {}

    Override override() const;
    void set_override(Override value);

    const std::string name;
    VersionSet served;
    // Whether it should be loaded.
    std::atomic<bool> wanted;

   private:
    friend class Catalog;

    std::mutex turn_;
    bool forgotten_ = false;  // Guarded by turn_.
    mutable std::mutex override_mutex_;
    Override override_;
  };

  // The right to change one model.
  struct Turn {
    std::shared_ptr<Entry> entry;
    std::unique_lock<std::mutex> lock;

    Entry* operator->() const { return entry.get(); }
  };

  // The arguments must outlive the catalog.
  Catalog(const RegistryOptions& options, const Store& store, const VersionLoader& loader,
          const RegistryHooks& hooks);

  // Makes the entry if there is none. With `wait` off, the turn is empty if somebody else has it.
  Turn TakeTurn(std::string_view name, bool wait = true);
  // Brings the model in step with the disk, and forgets it if it is not there. Gives what kept it
  // from being read, and not what kept it from loading.
  absl::Status Update(Turn& turn, VersionSet::Extras extras = {});

  absl::StatusOr<StoredModel> Read(std::string_view name, const Override& override = {}) const;
  // Those on disk, and those known.
  std::vector<std::string> Names() const;

  // As Registry's.
  absl::StatusOr<ModelVersionPtr> Find(std::string_view name, int64_t version) const;
  std::vector<ModelVersionPtr> Loaded(std::string_view name) const;
  bool AllReady() const;
  bool HasNews(std::string_view name) const;
  std::vector<IndexEntry> Index(std::string_view name) const;

 private:
  std::shared_ptr<Entry> Lookup(std::string_view name) const;
  std::vector<std::shared_ptr<Entry>> Entries() const;
  void AddToIndex(const std::string& name, std::vector<IndexEntry>& index) const;

  const RegistryOptions& options_;
  const Store& store_;
  const VersionLoader& loader_;
  const RegistryHooks& hooks_;
  mutable std::shared_mutex mutex_;
  std::map<std::string, std::shared_ptr<Entry>, std::less<>> entries_;  // Guarded by mutex_.
};

}  // namespace onnxd
