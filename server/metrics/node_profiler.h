// Times the nodes of a served model, on the requests that its clients send.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "engine/runtime/profile.h"

namespace onnxd {

struct NodeTotals {
  // Its seconds and flops are sums over the calls. Its output is that of the latest one.
  StepProfile sum;
  int64_t calls = 0;
};

struct Recording {
  bool in_progress = false;
  int64_t runs = 0;
  // The slowest first.
  std::vector<NodeTotals> nodes;
};

// Thread-safe. Outside a recording, a run pays for one relaxed load.
class NodeProfiler {
 public:
  static constexpr int kMaxRuns = 200;
  static constexpr std::chrono::seconds kMaxTime{60};

  // Discards the last recording and starts another, which ends at either limit above.
  void Start();
  Recording Read() const;

  // Returns run(profile), a Status or a StatusOr. `profile` is null outside a recording. A profiled
  // run cannot work in chunks, so one that lacks memory is repeated without the profile.
  template <typename Run>
  auto Sample(const Run& run) {
    if (runs_left_.load(std::memory_order_relaxed) <= 0 || !ClaimRun()) return run(nullptr);
    Profile steps;
    auto result = run(&steps);
    if (result.ok()) Add(std::move(steps));
    if (absl::IsResourceExhausted(StatusOf(result))) return run(nullptr);
    return result;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static absl::Status StatusOf(const absl::Status& status) { return status; }
  static absl::Status StatusOf(const auto& result) { return result.status(); }

  bool ClaimRun();
  void Add(Profile steps);

  // Written under the lock.
  std::atomic<int> runs_left_ = 0;
  mutable absl::Mutex mutex_;
  Clock::time_point end_ ABSL_GUARDED_BY(mutex_);
  int64_t runs_ ABSL_GUARDED_BY(mutex_) = 0;
  // By place and operator, so it grows no larger than the graph.
  std::map<std::pair<std::string, std::string>, NodeTotals> nodes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
