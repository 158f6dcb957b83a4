// A canary or a shadow in progress: its share of the requests, and how it has done.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/metrics/trial_totals.h"
#include "server/servables/servable.h"
#include "server/store/trial_plan.h"

namespace onnxd {

class Shadows;

// How one version answered a request.
struct TimedAnswer {
  absl::StatusOr<std::vector<InferOutput>> outputs = absl::UnknownError("no answer yet");
  std::chrono::nanoseconds time{0};
};

// Thread-safe.
class Trial {
 public:
  Trial(const TrialPlan& plan, int64_t active, std::shared_ptr<ModelStats> active_stats,
        std::shared_ptr<ModelStats> candidate_stats);

  const TrialPlan& plan() const { return plan_; }
  int64_t active() const { return active_; }

  // Counts a request that names no version, and says whether a canary gets it. Of any 100 in a row,
  // it gets exactly its share.
  bool TakesNext();

  // For a shadow. Outputs are compared as an upload's samples are.
  void Compare(const TimedAnswer& active, const TimedAnswer& shadow);
  void CountDropped();

  TrialTotals Totals() const;

 private:
  // A version's statistics, and what they were when the trial began.
  struct Baseline {
    explicit Baseline(std::shared_ptr<ModelStats> stats);
    TrialTotals::Side Since(int64_t version) const;

    std::shared_ptr<ModelStats> stats;
    ModelTotals start;
  };

  const TrialPlan plan_;
  const int64_t active_;
  const Baseline active_baseline_;
  const Baseline candidate_baseline_;
  std::atomic<uint64_t> requests_ = 0;
  mutable absl::Mutex mutex_;
  TrialTotals totals_ ABSL_GUARDED_BY(mutex_);
};

// Leads from a model's versions, which never change, to its current trial. Thread-safe.
class TrialSwitch {
 public:
  explicit TrialSwitch(std::shared_ptr<Shadows> shadows) : shadows_(std::move(shadows)) {}

  bool on() const { return on_.load(std::memory_order_relaxed); }
  // Null if there is no trial, and then it takes no lock.
  std::shared_ptr<Trial> Get() const;
  void Set(std::shared_ptr<Trial> trial);

  Shadows& shadows() const { return *shadows_; }

 private:
  const std::shared_ptr<Shadows> shadows_;
  std::atomic<bool> on_ = false;
  mutable absl::Mutex mutex_;
  std::shared_ptr<Trial> trial_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
