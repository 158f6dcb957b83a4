// The loaded versions of one model, and the swap from one set of them to the next.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/lifecycle/load_retry.h"
#include "server/lifecycle/trial.h"
#include "server/lifecycle/version_loader.h"
#include "server/store/store.h"

namespace onnxd {

// The non-const methods require the per-model lock (see Catalog). The const methods are
// thread-safe, and never wait for a load.
class VersionSet {
 public:
  // In on-demand mode, an update loads only what it is asked for, and gives the rest stand-ins.
  struct Demand {
    // 0 asks for every version that should be served, and sets none of the results.
    int64_t version = 0;
    // As for Registry::Use.
    std::span<const ModelVersionPtr> held;

    // The results. `crowded_out` says that it did not fit beside `held`.
    ModelVersionPtr loaded;
    bool crowded_out = false;
  };

  struct UpdateOptions {
    // Versions that failed are tried again even though their files have not changed.
    bool retry = false;
    // A version that is already loaded, from files that have since been published as that version.
    // In on-demand mode its servable must be a description, since the caller has held it while it
    // waited for the per-model lock, whose holder may have needed that memory.
    std::optional<LoadedVersion> prepared;
    Demand* demand = nullptr;
    // Whether a client has asked for the model. In on-demand mode, nothing else retries a load that
    // lacked memory, since it evicts every other model.
    bool requested = false;
    // As in VersionRequest.
    std::set<std::string>* tried_ensembles = nullptr;
  };

  // The inputs of a load. While they are unchanged, reloading would give the same result.
  struct Origin {
    VersionSource source;
    std::optional<std::string> config_json;
    UsedFiles files;
  };

  // What lookups see. Immutable.
  struct State {
    struct Loaded {
      ModelVersionPtr version;
      std::shared_ptr<const Origin> origin;
    };
    struct Failure {
      std::vector<Finding> findings;
      std::shared_ptr<const Origin> origin;
      LoadRetry retry;
    };

    std::map<int64_t, Loaded> loaded;
    // Load failures by version. The key is 0 if the model has no version to load, or its folder
    // cannot be read.
    std::map<int64_t, Failure> failures;
    std::set<int64_t> stored;
    int64_t pin = 0;
    int64_t active = 0;
    // As stored. `trial` is set while both of its versions can be served.
    TrialPlan trial_plan;
    std::shared_ptr<Trial> trial;
  };

  // Setting `stopping` cancels the set's loads. `stopping` and `loader` must outlive the set.
  VersionSet(std::string name, const VersionLoader& loader, const std::atomic<bool>& stopping,
             std::shared_ptr<Shadows> shadows);

  // Loads what is missing or has changed, and then swaps to it in one step. A version that fails to
  // load leaves the one before it serving.
  void Update(const StoredModel& stored, UpdateOptions options);
  // Unloads every version. `stored` is still used to tell "not loaded" from "unknown".
  void Clear(const StoredModel& stored);
  // Records why the store could not be read. The loaded versions keep serving.
  void NoteUnreadable(const absl::Status& why);

  // The statistics from an earlier load of the version, or null. Requires the per-model lock.
  std::shared_ptr<ModelStats> StatsOf(int64_t version);

  std::shared_ptr<const State> state() const;
  // The version that is being loaded, or 0.
  int64_t loading() const { return loading_; }

  // Grows whenever any model in the process changes its loaded or active versions.
  static uint64_t Generation();

 private:
  class Updater;

  // Both methods replace the state. Publish also logs the difference, and resets loading() to 0.
  void Publish(State next);
  void Set(State next);

  const std::string name_;
  const VersionLoader& loader_;
  const std::atomic<bool>& stopping_;
  const std::shared_ptr<TrialSwitch> trial_switch_;
  // The statistics of each stored version that has ever been loaded. Guarded by the per-model lock.
  std::map<int64_t, std::shared_ptr<ModelStats>> stats_;
  std::atomic<int64_t> loading_ = 0;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const State> state_ ABSL_GUARDED_BY(mutex_) = std::make_shared<State>();
};

}  // namespace onnxd
