// Runs copies of live requests on shadow versions, with what the live requests leave over.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/lifecycle/model_version.h"
#include "server/lifecycle/trial.h"

namespace onnxd {

class Registry;
class Scheduler;

struct ShadowCopy {
  // Null unless `model` has a shadow that may run the request. The copy still borrows the inputs.
  static std::unique_ptr<ShadowCopy> Of(const ModelVersionPtr& model, const InferRequest& request);

  std::shared_ptr<Trial> trial;
  // A copy that waits must not keep the live version from being evicted.
  std::weak_ptr<const ModelVersion> live_model;
  InferRequest request;
  TimedAnswer live_answer;
  // Of the inputs and the live outputs.
  int64_t bytes = 0;
  RunControl::Clock::time_point answered_at;
};

// One copy runs at a time in the whole server. It starts only on an idle worker, and is stopped if
// live requests have to wait. Thread-safe.
class Shadows {
 public:
  // Both must outlive the call to Stop.
  Shadows(Registry& registry, const Scheduler& scheduler)
      : registry_(registry), scheduler_(scheduler) {}

  // Call before the live reply is handed on, since that frees the inputs. Returns false if the copy
  // is dropped.
  bool Capture(ShadowCopy& copy, const absl::StatusOr<InferResult>& live,
               std::chrono::nanoseconds time);
  // Call after the live reply, with a copy that Capture has taken. Never waits.
  void Run(std::unique_ptr<ShadowCopy> copy);

  // Drops the waiting copies and all later ones, and waits for the one that runs.
  void Stop();

 private:
  void Work();
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopped_ || !queue_.empty(); }
  // Null if the shadow is gone, or loading it would take memory that live models are using.
  ModelVersionPtr FindShadow(const ShadowCopy& copy);
  // nullopt if the copy had to give way.
  std::optional<TimedAnswer> Answer(ShadowCopy& copy);

  Registry& registry_;
  const Scheduler& scheduler_;
  // Of the copies between Capture and the end of their runs.
  std::atomic<int> copies_ = 0;
  std::atomic<int64_t> bytes_ = 0;
  // Written under the mutex.
  std::atomic<bool> stopped_ = false;
  absl::Mutex mutex_;
  std::deque<std::unique_ptr<ShadowCopy>> queue_ ABSL_GUARDED_BY(mutex_);
  // Started by the first copy.
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
