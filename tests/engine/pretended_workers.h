#pragma once

#include <cstdint>

#include "engine/base/parallel.h"

namespace onnxd {

// Has work partitioned for any number of workers, but runs it on this thread, last task first.
class PretendedWorkers final : public Parallel {
 public:
  explicit PretendedWorkers(int workers) : workers_(workers) {}

  int workers() const override { return workers_; }
  void For(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) override {
    for (int64_t task = tasks - 1; task >= 0; --task) {
      body(task, workers_ - 1 - static_cast<int>(task % workers_));
    }
  }

 private:
  int workers_;
};

}  // namespace onnxd
