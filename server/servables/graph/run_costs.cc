#include "server/servables/graph/run_costs.h"

#include <algorithm>
#include <bit>

namespace onnxd {
namespace {

// The first run of a new size also plans it, so a level's cost is trusted only after a few runs.
constexpr int64_t kTrialRuns = 3;
// A larger batch delays its first request, so it has to be cheaper by more than noise.
constexpr double kRequiredCost = 0.95;
// Other models wait for a batch's thread. So a batch may double only while it takes under 10 ms, or
// under 1.5 times one request.
constexpr double kShortRunSeconds = 0.01;
constexpr double kLittleLonger = 1.5;
constexpr int64_t kRetrialPeriod = 32;

}  // namespace

int RunCosts::LevelOf(int64_t requests) {
  constexpr int kTop = std::tuple_size_v<decltype(levels_)> - 1;
  return std::min<int>(std::bit_width(static_cast<uint64_t>(requests - 1)), kTop);
}

void RunCosts::Record(int64_t requests, double work, double seconds) {
  Level& level = levels_[LevelOf(requests)];
  const double cost = seconds / work;
  if (++level.samples == 1) {
    level.seconds_per_work = cost;
  } else if (level.samples <= kTrialRuns) {
    level.seconds_per_work = std::min(level.seconds_per_work, cost);
  } else {
    // A moving average, with outliers such as a preempted run capped at twice its value.
    level.seconds_per_work +=
        (std::min(cost, 2 * level.seconds_per_work) - level.seconds_per_work) / 4;
  }
}

double RunCosts::Estimate(int64_t requests, double work) const {
  const Level& level = levels_[LevelOf(requests)];
  return (level.samples > 0 ? level : levels_[0]).seconds_per_work * work;
}

int64_t RunCosts::NextBatchLimit(double work) {
  const double longest = std::max(kShortRunSeconds, kLittleLonger * Estimate(1, work));
  const auto may_double = [&](int level) {
    const int64_t requests = int64_t{1} << level;
    return level + 1 < std::ssize(levels_) && Estimate(requests, work * requests) <= longest;
  };
  if (levels_[0].samples < kTrialRuns) return 1;
  int best = 0;
  // A kernel's cost rises in steps with the batch size, so the search looks past one level that
  // gains nothing.
  for (int next = 1; next <= best + 2 && may_double(next - 1); ++next) {
    if (levels_[next].samples < kTrialRuns) return int64_t{1} << next;
    if (levels_[next].seconds_per_work < kRequiredCost * levels_[best].seconds_per_work) {
      best = next;
    }
  }
  const int64_t phase = ++decisions_ % (2 * kRetrialPeriod);
  if (phase == 0 && best > 0) --best;
  if (phase == kRetrialPeriod && may_double(best)) ++best;
  return int64_t{1} << best;
}

}  // namespace onnxd
