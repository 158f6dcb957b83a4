#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/lifecycle/registry.h"
#include "server/lifecycle/version_loader.h"
#include "server/store/store.h"

namespace onnxd {

// The loaded versions of one model. Callers of Update take turns; the rest is thread-safe.
class VersionSet {
 public:
  // What Update is given beyond the disk's content.
  struct Extras {
    // Versions that failed are tried again even though their files have not changed.
    bool retry = false;
    // Already loaded, from files that are now this version's.
    std::optional<ModelVersion> prepared;
  };

  // What lookups see.
  struct State {
    struct Loaded {
      ModelVersionPtr version;
      Stamp stamp;
    };
    struct Failure {
      std::vector<Finding> findings;
      Stamp stamp;
    };

    std::map<int64_t, Loaded> loaded;
    // Under 0 if the model has no version to load, or its folder cannot be read.
    std::map<int64_t, Failure> failures;
    std::set<int64_t> stored;
    int64_t pin = 0;
    int64_t active = 0;
    int64_t loading = 0;
  };

  VersionSet(std::string name, const VersionLoader& loader, const RegistryHooks& hooks);

  // Loads what is missing or has changed, and then swaps to it in one step. A version that fails to
  // load leaves the one before it serving.
  void Update(const StoredModel& stored, Extras extras);
  // Serves nothing. `stored` still tells "not loaded" from "unknown".
  void Clear(const StoredModel& stored);
  // Keeps serving, and notes that the disk cannot be read.
  void NoteUnreadable(const absl::Status& why);

  std::shared_ptr<const State> state() const;

 private:
  class Updater;

  void Publish(State next);
  void Set(State next);

  const std::string name_;
  const VersionLoader& loader_;
  const RegistryHooks& hooks_;
  mutable std::mutex mutex_;
  std::shared_ptr<const State> state_ = std::make_shared<State>();  // Guarded by mutex_.
};

}  // namespace onnxd
