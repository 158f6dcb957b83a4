#include "server/metrics/model_stats.h"

#include <algorithm>
#include <bit>

namespace onnxd {

ComputeTimes& ComputeTimes::operator+=(const ComputeTimes& other) {
  input += other.input;
  infer += other.infer;
  output += other.output;
  return *this;
}

void DurationHistogram::Add(std::chrono::nanoseconds duration) {
  const double seconds = std::chrono::duration<double>(duration).count();
  ++counts[std::ranges::lower_bound(kBoundsSeconds, seconds) - kBoundsSeconds.begin()];
  sum += duration;
}

Outcome OutcomeOf(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return Outcome::kOk;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kUnimplemented:
      return Outcome::kInvalid;
    case absl::StatusCode::kNotFound:
      return Outcome::kNotFound;
    case absl::StatusCode::kUnavailable:
      return Outcome::kUnavailable;
    case absl::StatusCode::kDeadlineExceeded:
      return Outcome::kTimeout;
    case absl::StatusCode::kCancelled:
      return Outcome::kCancelled;
    case absl::StatusCode::kResourceExhausted:
      return Outcome::kExhausted;
    default:
      return Outcome::kError;
  }
}

void ModelStats::RecordSuccess(int64_t rows, std::chrono::nanoseconds total,
                               std::chrono::nanoseconds queue, const ComputeTimes& compute) {
  const std::lock_guard lock(mutex_);
  totals_.last_request = std::chrono::system_clock::now();
  ++totals_.outcomes[static_cast<int>(Outcome::kOk)];
  ++totals_.successes;
  totals_.rows += rows;
  totals_.request_time.Add(total);
  totals_.queue_time.Add(queue);
  totals_.compute_time.Add(compute.input + compute.infer + compute.output);
  totals_.compute += compute;
}

void ModelStats::RecordFailure(const absl::Status& status, std::chrono::nanoseconds total) {
  const std::lock_guard lock(mutex_);
  totals_.last_request = std::chrono::system_clock::now();
  ++totals_.outcomes[static_cast<int>(OutcomeOf(status))];
  ++totals_.failures;
  totals_.failure_time += total;
}

void ModelStats::RecordRun(int64_t rows, const ComputeTimes& compute) {
  // Clients choose the sizes, so large ones share entries.
  constexpr int64_t kLargestExact = 256;
  if (rows > kLargestExact) rows = std::bit_ceil(static_cast<uint64_t>(rows));
  const std::lock_guard lock(mutex_);
  ++totals_.runs;
  ModelTotals::Runs& runs = totals_.runs_by_rows[rows];
  ++runs.count;
  runs.times += compute;
}

ModelTotals ModelStats::Totals() const {
  const std::lock_guard lock(mutex_);
  ModelTotals totals = totals_;
  totals.waiting = waiting_.load(std::memory_order_relaxed);
  return totals;
}

}  // namespace onnxd
