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

DurationHistogram& DurationHistogram::operator+=(const DurationHistogram& other) {
  for (size_t i = 0; i < counts.size(); ++i) counts[i] += other.counts[i];
  sum += other.sum;
  return *this;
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

ModelStats::Shard& ModelStats::ThisThreadsShard() {
  static std::atomic<size_t> threads = 0;
  thread_local const size_t index = threads++;
  return shards_[index % shards_.size()];
}

void ModelStats::RecordSuccess(int64_t batch_size, std::chrono::nanoseconds total,
                               std::chrono::nanoseconds queue, const ComputeTimes& compute) {
  Shard& shard = ThisThreadsShard();
  const absl::MutexLock lock(shard.mutex);
  ModelTotals& totals = shard.totals;
  totals.last_request = std::chrono::system_clock::now();
  ++totals.outcomes[static_cast<int>(Outcome::kOk)];
  ++totals.successes;
  totals.rows += batch_size;
  totals.request_time.Add(total);
  totals.queue_time.Add(queue);
  totals.compute_time.Add(compute.input + compute.infer + compute.output);
  totals.compute += compute;
}

void ModelStats::RecordFailure(const absl::Status& status, std::chrono::nanoseconds total) {
  Shard& shard = ThisThreadsShard();
  const absl::MutexLock lock(shard.mutex);
  ModelTotals& totals = shard.totals;
  totals.last_request = std::chrono::system_clock::now();
  ++totals.outcomes[static_cast<int>(OutcomeOf(status))];
  ++totals.failures;
  totals.failure_time += total;
}

void ModelStats::RecordTokens(int64_t tokens, int64_t truncated_inputs) {
  Shard& shard = ThisThreadsShard();
  const absl::MutexLock lock(shard.mutex);
  shard.totals.tokens += tokens;
  shard.totals.truncated_inputs += truncated_inputs;
}

void ModelStats::RecordCacheLookup(bool hit, std::chrono::nanoseconds time) {
  Shard& shard = ThisThreadsShard();
  const absl::MutexLock lock(shard.mutex);
  ModelTotals::Lookups& lookups = hit ? shard.totals.cache_hits : shard.totals.cache_misses;
  ++lookups.count;
  lookups.time += time;
}

void ModelStats::RecordRun(int64_t batch_size, const ComputeTimes& compute) {
  // Clients choose the batch sizes, so large sizes share entries to bound the table.
  constexpr int64_t kLargestExact = 256;
  if (batch_size > kLargestExact) batch_size = std::bit_ceil(static_cast<uint64_t>(batch_size));
  Shard& shard = ThisThreadsShard();
  const absl::MutexLock lock(shard.mutex);
  ++shard.totals.runs;
  ModelTotals::Runs& runs = shard.totals.runs_by_rows[batch_size];
  ++runs.count;
  runs.times += compute;
}

void ModelStats::UpdateGeneration(absl::FunctionRef<void(GenerationTotals&)> update) {
  const absl::MutexLock lock(generation_mutex_);
  update(generation_ ? *generation_ : generation_.emplace());
}

ModelTotals ModelStats::Totals() const {
  ModelTotals sum;
  for (const Shard& shard : shards_) {
    const absl::MutexLock lock(shard.mutex);
    const ModelTotals& part = shard.totals;
    for (size_t i = 0; i < sum.outcomes.size(); ++i) sum.outcomes[i] += part.outcomes[i];
    sum.failures += part.failures;
    sum.failure_time += part.failure_time;
    sum.last_request = std::max(sum.last_request, part.last_request);
    sum.successes += part.successes;
    sum.rows += part.rows;
    sum.request_time += part.request_time;
    sum.queue_time += part.queue_time;
    sum.compute_time += part.compute_time;
    sum.compute += part.compute;
    sum.tokens += part.tokens;
    sum.truncated_inputs += part.truncated_inputs;
    for (const auto lookups : {&ModelTotals::cache_hits, &ModelTotals::cache_misses}) {
      (sum.*lookups).count += (part.*lookups).count;
      (sum.*lookups).time += (part.*lookups).time;
    }
    sum.runs += part.runs;
    for (const auto& [batch_size, runs] : part.runs_by_rows) {
      sum.runs_by_rows[batch_size].count += runs.count;
      sum.runs_by_rows[batch_size].times += runs.times;
    }
  }
  sum.waiting = waiting_.load(std::memory_order_relaxed);
  const absl::MutexLock lock(generation_mutex_);
  sum.generation = generation_;
  return sum;
}

}  // namespace onnxd
