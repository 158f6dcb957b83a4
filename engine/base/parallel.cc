#include "engine/base/parallel.h"

namespace onnxd {

void Parallel::ForRanges(int64_t count, int64_t grain, RangeBody body) {
  const int granted = workers();
  // Two ranges per worker, so that the other workers can make up for one that arrives late.
  const int64_t ranges = WorkersFor(granted == 1 ? 1 : 2 * granted, count, grain);
  if (ranges == 1) {
    RunRange(0, count, grain, 0, body);
    return;
  }
  For(ranges, [&](int64_t range, int worker) {
    RunRange(count * range / ranges, count * (range + 1) / ranges, grain,
             ranges < granted ? static_cast<int>(range) : worker, body);
  });
}

bool Parallel::RunRange(int64_t begin, int64_t end, int64_t grain, int worker,
                        RangeBody body) const {
  // About a millisecond of work. Shorter pieces would cost some kernels their locality.
  constexpr int64_t kGrainsBetweenChecks = 128;
  grain = std::max<int64_t>(grain, 1);
  while ((end - begin) / (2 * kGrainsBetweenChecks) >= grain) {
    const int64_t piece_end = begin + kGrainsBetweenChecks * grain;
    body(std::exchange(begin, piece_end), piece_end, worker);
    if (Interrupted()) return false;
  }
  if (begin < end) body(begin, end, worker);
  return true;
}

}  // namespace onnxd
