// What is left of a version that loads on demand while it is out of memory.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/lifecycle/model_version.h"

namespace onnxd {

class Residency;

// Holds one load of a version, until it is evicted. Thread-safe.
class VersionSlot {
 public:
  using Clock = std::chrono::steady_clock;

  // What the stand-in that has this slot can say about its version.
  enum class Knowledge : uint8_t {
    kNothing,      // It has never been loaded, and has no task.
    kMayHaveTask,  // It has never been loaded, and its folder has a task's files.
    kDescribed,    // Its tensors, config, task and report are known.
  };

  VersionSlot(Residency& residency, Knowledge knowledge, ModelVersionPtr version = nullptr)
      : residency_(residency), knowledge_(knowledge), version_(std::move(version)) {}

  Residency& residency() const { return residency_; }
  Knowledge knowledge() const { return knowledge_; }
  bool resident() const;
  // Whether it is resident, and no request, sequence or worker holds it.
  bool idle() const;
  Clock::time_point last_used() const { return last_used_; }

  // The version, which is not evicted while the result is held. Null if it is not resident or,
  // unless `even_if_draining` is set, if it is draining.
  ModelVersionPtr Use(bool even_if_draining = false);
  // Frees the version if it is idle, and says whether it was.
  bool Evict();

  // A version under steady traffic is never idle. While it drains, new requests wait, so that it
  // can be evicted once the running ones end.
  void SetDraining(bool draining);
  // Waits for the end of the drain that is in progress, if there is one.
  void AwaitDrain() const;

 private:
  bool IsIdle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  Residency& residency_;
  const Knowledge knowledge_;
  std::atomic<Clock::time_point> last_used_ = Clock::now();
  mutable absl::Mutex mutex_;
  ModelVersionPtr version_ ABSL_GUARDED_BY(mutex_);
  // Counts the starts and the ends of drains, so it is odd during one.
  uint64_t drain_changes_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A servable that has the signature and task of `servable`, but keeps none of its memory and runs
// nothing. With null, it describes nothing.
std::shared_ptr<Servable> DescriptionOf(const std::shared_ptr<Servable>& servable);

inline bool IsDescribed(const ModelVersion& version) {
  return version.slot == nullptr || version.slot->knowledge() == VersionSlot::Knowledge::kDescribed;
}

inline bool IsResident(const ModelVersion& version) {
  return version.slot == nullptr || version.slot->resident();
}

}  // namespace onnxd
