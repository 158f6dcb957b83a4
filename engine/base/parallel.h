// How a kernel spreads its work over the threads that its run may use.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/functional/function_ref.h"

namespace onnxd {

class Parallel {
 public:
  virtual ~Parallel() = default;

  // The most threads that work on one call at a time. This is the run's thread grant. It does
  // not change during a run, so scratch memory can be sized by it.
  virtual int workers() const = 0;

  // Calls `body` once for each task in [0, tasks), and returns when all have ended. Calls that run
  // at the same time have different `worker` numbers, below workers(). Tasks are handed out in
  // order as threads come free. A task must not call For. A run that is cancelled or past its
  // deadline still runs every task, unless its kernel asks Interrupted().
  virtual void For(int64_t tasks, absl::FunctionRef<void(int64_t task, int worker)> body) = 0;

  // True once the run is cancelled or past its deadline. Its results are then thrown away, so a
  // long kernel may stop early. Any thread may ask; it costs a clock reading.
  virtual bool Interrupted() const { return false; }

  // Cuts [0, count) into ranges of at least `grain` items. Choose a grain that takes some
  // microseconds: less work than two grains stays on the calling thread.
  void ForRanges(int64_t count, int64_t grain,
                 absl::FunctionRef<void(int64_t begin, int64_t end, int worker)> body) {
    const int64_t most = workers() == 1 ? 1 : int64_t{2} * workers();
    const int64_t ranges = std::min(most, count / std::max<int64_t>(grain, 1));
    if (ranges <= 1) {
      if (count > 0) body(0, count, 0);
      return;
    }
    For(ranges, [&](int64_t range, int worker) {
      body(count * range / ranges, count * (range + 1) / ranges, worker);
    });
  }
};

// Runs everything on the calling thread.
class Serial final : public Parallel {
 public:
  int workers() const override { return 1; }
  void For(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) override {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
  }
};

}  // namespace onnxd
