// What the tests of kernels share.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "engine/base/parallel.h"
#include "engine/kernels/common/targets.h"
#include "engine/kernels/int8/gemm.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"

namespace onnxd::simd {

// Cuts work as a pool would, but stays on this thread.
class ThreeWorkers final : public Parallel {
 public:
  int workers() const override { return 3; }
  void For(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) override {
    for (int64_t task = tasks - 1; task >= 0; --task) body(task, static_cast<int>(task % 3));
  }
};

inline void OnEveryTarget(absl::FunctionRef<void()> check) {
  for (const int64_t target : UsableTargets()) {
    SCOPED_TRACE(TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

// The methods that this CPU has on the current target.
inline std::vector<Int8Method> UsableInt8Methods() {
  std::vector<Int8Method> methods = {Int8Method::kPairs, Int8Method::kDots, Int8Method::kMatrices};
  std::erase_if(methods, [](Int8Method method) { return method > FastestInt8Method(); });
  return methods;
}

// In [-1, 1].
inline std::vector<float> RandomFloats(int64_t count, int seed) {
  std::minstd_rand random(seed + 1);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 2001) / 1000 - 1;
  return values;
}

}  // namespace onnxd::simd
