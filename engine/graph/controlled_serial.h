#pragma once

#include "engine/graph/run_context.h"

namespace onnxd {

// Runs everything on the calling thread, and lets a long kernel see that it should stop.
class ControlledSerial final : public Parallel {
 public:
  // `control` must outlive it.
  explicit ControlledSerial(const RunControl& control) : control_(control) {}

  int workers() const override { return 1; }
  void For(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) override {
    Serial().For(tasks, body);
  }
  bool Interrupted() const override { return !control_.Check().ok(); }

 private:
  const RunControl& control_;
};

}  // namespace onnxd
