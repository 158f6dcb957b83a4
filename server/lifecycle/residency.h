// Decides which versions stay in memory in on-demand mode, and when a load may start.
#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/evictor.h"
#include "server/lifecycle/version_slot.h"

namespace onnxd {

// A load claims its memory before it starts, and holds none while it waits. So loads that each need
// most of the budget take turns, and cannot deadlock. Evicting takes no per-model lock.
// Thread-safe.
class Residency final : public Evictor {
 public:
  struct Attempt {
    // Null if the load failed.
    std::shared_ptr<Servable> servable;
    bool lacked_memory = false;
  };

  // The result is the process's Evictor.
  static std::shared_ptr<Residency> Create(int max_loads);
  explicit Residency(int max_loads) : max_loads_(max_loads) {}

  // Calls `load` once there is room for weights of `bytes`. If it lacks memory, calls it again with
  // more room, and at last with no version resident but those in `held`, which the caller keeps.
  void Load(int64_t bytes, std::span<const ModelVersionPtr> held, const RunControl& control,
            absl::FunctionRef<Attempt()> load);
  // Puts a version that Load has made in a slot, from which it can be evicted.
  std::shared_ptr<VersionSlot> Keep(ModelVersionPtr version);

  // Calls `run` with no version but `held` resident or loading, unless `control` ends the wait
  // first.
  void RunAlone(std::span<const ModelVersionPtr> held, const RunControl& control,
                absl::FunctionRef<void()> run);

  int64_t EvictableBytes() override;
  bool EvictOne() override;

 private:
  using Clock = VersionSlot::Clock;

  // It stays listed for as long as its servable lives, which may be longer than its slot does.
  struct Resident {
    std::weak_ptr<Servable> servable;
    std::weak_ptr<VersionSlot> slot;
    int64_t bytes = 0;
  };
  struct Busy {
    // Null if it cannot be drained.
    std::shared_ptr<VersionSlot> slot;
    int64_t bytes = 0;
  };
  struct Survey {
    int64_t idle_bytes = 0;
    std::vector<Busy> busy;
  };
  class Drain;

  // Waits until `bytes` are free, or nothing else is left to free. Returns whether waiting longer
  // could give no more room. Call Release afterwards.
  bool Claim(int64_t bytes, std::span<const ModelVersionPtr> held, const RunControl& control);
  void Release(int64_t bytes);
  Survey SurveyOthers(std::span<const ModelVersionPtr> held) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int max_loads_;
  absl::Mutex mutex_;
  absl::CondVar claims_changed_;
  std::vector<Resident> residents_ ABSL_GUARDED_BY(mutex_);
  int claims_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t claimed_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // The sizes of the claims that wait, oldest first. Only the first drains versions.
  std::list<int64_t> waiting_ ABSL_GUARDED_BY(mutex_);
  // Until then, no claim may pass the first.
  Clock::time_point in_order_until_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
