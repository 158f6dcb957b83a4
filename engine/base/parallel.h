// How a kernel spreads its work over the threads that its run may use.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#include "absl/functional/function_ref.h"

namespace onnxd {

class Parallel {
 public:
  using RangeBody = absl::FunctionRef<void(int64_t begin, int64_t end, int worker)>;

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
  // long kernel may stop early. Any thread may call this; it costs one clock read.
  virtual bool Interrupted() const { return false; }

  // Cuts [0, count) into ranges of at least `grain` items. Choose a grain that takes some
  // microseconds: less work than two grains stays on the calling thread. Worker numbers are below
  // WorkersFor(workers(), count, grain).
  //
  // An interrupted run skips ranges, and leaves their outputs unwritten. Ask Interrupted() before
  // using those outputs as indices, or keeping them beyond the run.
  void ForRanges(int64_t count, int64_t grain, RangeBody body);

  // How many of `workers` ForRanges uses, and so how many need scratch memory.
  static constexpr int WorkersFor(int workers, int64_t count, int64_t grain) {
    return static_cast<int>(std::clamp<int64_t>(count / std::max<int64_t>(grain, 1), 1, workers));
  }

  // Calls `body` on [begin, end), on this thread. A range of hundreds of grains is cut into pieces,
  // with a check of Interrupted() after each. False if that stopped it.
  bool RunRange(int64_t begin, int64_t end, int64_t grain, int worker, RangeBody body) const;
};

// Runs everything on the calling thread.
class Serial final : public Parallel {
 public:
  // Never interrupted.
  Serial() = default;
  explicit Serial(std::function<bool()> interrupted) : interrupted_(std::move(interrupted)) {}

  int workers() const override { return 1; }
  void For(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) override {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
  }
  bool Interrupted() const override { return interrupted_ && interrupted_(); }

 private:
  std::function<bool()> interrupted_;
};

}  // namespace onnxd
