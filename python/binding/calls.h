// Calls from Python into the engine: the GIL, Ctrl-C, fork and errors.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"
#include "engine/runtime/thread_pool.h"

namespace onnxd::python {

namespace nb = nanobind;

// Raises onnxd.RunError, or the subclass for the status code, unless `status` is OK.
void RaiseIfError(const absl::Status& status);

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  RaiseIfError(result.status());
  return *std::move(result);
}

// Stops the calls that it is given to, from any Python thread. The GIL guards it.
struct CallControl {
  void SetTerminate(bool value);

  bool terminate = false;
  // In seconds; 0 for none.
  double timeout = 0;
  // The cancellation flags of the calls in progress.
  std::vector<std::atomic<bool>*> running;
};

// Calls `work` without the GIL. `control` may be null. On the main thread, Ctrl-C cancels the work
// and raises what Python's handler raises. If that raises nothing, `work` is called again.
void CallEngine(CallControl* control, absl::FunctionRef<void(const RunControl&)> work);

// A pool of that many threads, or for 0 the process's shared pool. Null if there is only one thread
// to use.
std::shared_ptr<ThreadPool> PoolOf(int threads);

// For RunOptions::threads. It is 1 in a process that was forked from one with a pool: oneTBB's
// threads are gone there, and may have left its locks held.
int ThreadsOfRun();

// Call this once, before the functions above.
void WatchForks();

}  // namespace onnxd::python
