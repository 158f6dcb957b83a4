#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "engine/base/parallel.h"

namespace onnxd {

struct RunControl;

// One thread budget for runs and their kernels. Runs stay on the threads that call them, so keep at
// most `threads` of those. A lone run is helped by the rest of the budget, and many runs get one
// thread each. Idle helpers sleep.
class ThreadPool {
 public:
  // 0 means AvailableCpus().
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();

  int threads() const;

  // Calls `run` on this thread, with the Parallel that its kernels are to use.
  void Execute(const RunControl& control, absl::FunctionRef<void(Parallel&)> run);

 private:
  class Team;
  struct Shared;

  std::unique_ptr<Shared> shared_;
};

}  // namespace onnxd
