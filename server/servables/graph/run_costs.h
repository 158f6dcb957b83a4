#pragma once

#include <array>
#include <cstdint>

namespace onnxd {

// What runs of one model have cost, alone and merged, and from that how many requests to merge.
// Work is counted in input elements. Not thread-safe.
class RunCosts {
 public:
  void Record(int64_t requests, double work, double seconds);

  // The time that `requests` with this much work between them should take; 0 until it is known.
  double Estimate(int64_t requests, double work) const;

  // The most requests of this size to merge now. It doubles for as long as that lowers the cost of
  // each and keeps runs short, and now and then tries a neighbouring size again.
  int64_t NextBatchLimit(double work);

 private:
  // Level n holds the runs of up to 2^n requests.
  struct Level {
    double seconds_per_work = 0;
    int64_t samples = 0;
  };

  static int LevelOf(int64_t requests);

  std::array<Level, 11> levels_;
  int64_t decisions_ = 0;
};

}  // namespace onnxd
