#pragma once

#include <array>
#include <cstdint>

namespace onnxd {

// Tracks the measured run times of one model, batched and unbatched, to decide how many requests to
// merge. Work is counted in input elements. Not thread-safe.
class RunCosts {
 public:
  void Record(int64_t requests, double work, double seconds);

  // The expected run time of `requests` requests with `work` in total; 0 until it has been
  // measured.
  double Estimate(int64_t requests, double work) const;

  // The most requests of this size to merge now. The limit doubles for as long as that lowers the
  // cost per request and keeps runs short, and occasionally tries a neighbouring size again.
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
