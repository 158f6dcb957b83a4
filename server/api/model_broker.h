// Gives each request its version: the canary for its share, and loaded first if need be.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/api/api.h"
#include "server/api/worker_pool.h"
#include "server/servables/model_finder.h"

namespace onnxd {

// Thread-safe. No method waits. A callback runs at once if its versions are in memory, and else on
// another thread, in order of arrival.
class ModelBroker {
 public:
  // `registry` must outlive the broker. At most `max_waiting` calls wait for one version.
  ModelBroker(Registry& registry, bool on_demand, int64_t max_waiting)
      : registry_(registry), on_demand_(on_demand), max_waiting_(max_waiting) {}

  // Whether a request can go straight to a version that Registry::Find gave.
  static bool IsDirect(const ModelVersion& found);

  // The version for one request. Without `may_be_canary`, version 0 is always the active one.
  void Acquire(WantedModel wanted, const RunControl& control, ModelCallback then,
               bool may_be_canary = true);
  // As ModelFinder::Find.
  void Find(std::vector<WantedModel> wanted, const RunControl& control, ModelFinder::Callback done);

  // SubmitRequest. In on-demand mode, a request that lacks memory because other models are busy
  // runs again, once those have been evicted.
  void Submit(const ModelVersionPtr& model, InferRequest request, InferCallback done,
              std::shared_ptr<PieceSink> pieces);

  // Fails the calls that are cancelled or late. Their loads go on, for the next call.
  void Tick();

 private:
  using Versions = std::vector<ModelVersionPtr>;

  struct Waiter {
    std::vector<WantedModel> wanted;
    bool may_be_canary = true;
    RunControl control;
    std::function<void(absl::StatusOr<Versions>)> then;
    // What Registry::Find gave for `wanted`.
    Versions chosen;
    // Whether it holds one version while it waits for more memory. Two such waiters could deadlock,
    // so they share one queue.
    bool holds_and_waits = false;
  };
  // A model's name and version. Both are empty for the queue of those that hold and wait.
  using Key = std::pair<std::string, int64_t>;
  using Waiters = std::list<std::shared_ptr<Waiter>>;

  absl::StatusOr<ModelVersionPtr> Choose(const WantedModel& wanted, bool may_be_canary) const;
  void Dispatch(Waiter waiter);
  bool HasQueue(const Key& key);
  void Enqueue(const Key& key, Waiter waiter);
  void ServeQueue(const Key& key);
  // Blocks. The result is empty if some model has changed or is being loaded by another thread, so
  // that the choice must be made again.
  absl::StatusOr<Versions> Load(const Versions& chosen);
  void RunAlone(const ModelVersionPtr& model, InferRequest request, InferCallback done);

  Registry& registry_;
  const bool on_demand_;
  const int64_t max_waiting_;
  std::atomic<bool> any_queue_ = false;
  absl::Mutex mutex_;
  // A key is present for as long as a thread serves it.
  std::map<Key, Waiters> queues_ ABSL_GUARDED_BY(mutex_);
  WorkerPool threads_{64};
};

}  // namespace onnxd
