#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "engine/base/parallel.h"

namespace onnxd {

struct RunControl;

// One thread budget for runs and their kernels. A run stays on the thread that calls Execute, so
// call Execute from at most `threads` threads at once. Workers join a run up to its grant while the
// budget has idle threads, and leave when other runs arrive. Idle workers sleep. Thread-safe.
class ThreadPool {
 public:
  // 0 means AvailableCpus().
  explicit ThreadPool(int threads = 0);
  // For a machine with `cpus` CPUs, so that tests can partition work as a larger one would.
  ThreadPool(int threads, int cpus);
  ~ThreadPool();

  int threads() const;
  // How many of the threads can run at once: no more than the CPUs of the affinity mask.
  int capacity() const;

  // Calls `run` on this thread, with the Parallel that its kernels are to use. Its workers() is the
  // run's grant: `threads` rounded down to a power of two, or the whole capacity. With `threads` 0,
  // or left out, the run gets an even share of the capacity.
  void Execute(const RunControl& control, int threads, absl::FunctionRef<void(Parallel&)> run);
  void Execute(const RunControl& control, absl::FunctionRef<void(Parallel&)> run);

 private:
  class ThreadGroup;
  struct Shared;

  std::unique_ptr<Shared> shared_;
};

}  // namespace onnxd
