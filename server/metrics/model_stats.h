// The statistics of one model version. ModelStatistics and /metrics both read them.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/metrics/node_profiler.h"

namespace onnxd {

// Where the time of a run went. Input and output are the merging and splitting of a batch.
struct ComputeTimes {
  std::chrono::nanoseconds input{0};
  std::chrono::nanoseconds infer{0};
  std::chrono::nanoseconds output{0};

  ComputeTimes& operator+=(const ComputeTimes& other);
};

struct DurationHistogram {
  static constexpr std::array kBoundsSeconds = {25e-6, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3,
                                                5e-3,  1e-2, 2.5e-2, 5e-2, 0.1,  0.25,
                                                0.5,   1.0,  2.5,    5.0,  10.0, 30.0};

  // The count in each bucket, not cumulative. The last bucket holds the values above every bound.
  std::array<int64_t, kBoundsSeconds.size() + 1> counts{};
  std::chrono::nanoseconds sum{0};

  void Add(std::chrono::nanoseconds duration);
  DurationHistogram& operator+=(const DurationHistogram& other);
};

// How a call ended, as the label `outcome` has it.
enum class Outcome : uint8_t {
  kOk,
  kInvalid,
  kNotFound,
  kUnavailable,
  kTimeout,
  kCancelled,
  kExhausted,
  kError,
};
inline constexpr std::array kOutcomeNames = {"ok",      "invalid",   "not_found", "unavailable",
                                             "timeout", "cancelled", "exhausted", "error"};
using OutcomeCounts = std::array<int64_t, kOutcomeNames.size()>;

Outcome OutcomeOf(const absl::Status& status);

// What a generator has done, for every request whatever its outcome, and what it holds now.
struct GenerationTotals {
  DurationHistogram first_token_time;
  DurationHistogram time_between_tokens;
  int64_t prompt_tokens = 0;
  // The prompt tokens that came from a reused prefix.
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;

  // Change these by deltas, because during a reload two servables report here.
  int64_t running_sequences = 0;
  int64_t cache_bytes = 0;
  int64_t idle_cache_bytes = 0;
};

struct ModelTotals {
  struct Runs {
    int64_t count = 0;
    ComputeTimes times;
  };

  OutcomeCounts outcomes{};
  int64_t failures = 0;
  std::chrono::nanoseconds failure_time{0};
  std::chrono::system_clock::time_point last_request;

  // Totals over the successful requests. A request in a batch is charged the whole time of the
  // batch's run.
  int64_t successes = 0;
  // The sum of their batch sizes.
  int64_t rows = 0;
  DurationHistogram request_time;
  DurationHistogram queue_time;
  DurationHistogram compute_time;
  ComputeTimes compute;

  // Of the texts that a task has read.
  int64_t tokens = 0;
  int64_t truncated_inputs = 0;

  // The time is that of the lookups and, for misses, of storing the replies.
  struct Lookups {
    int64_t count = 0;
    std::chrono::nanoseconds time{0};
  };
  Lookups cache_hits;
  Lookups cache_misses;

  int64_t runs = 0;
  std::map<int64_t, Runs> runs_by_rows;

  // Requests in the queue now.
  int64_t waiting = 0;

  // Only a generator has these.
  std::optional<GenerationTotals> generation;
};

// A version's statistics, which survive its reload or unload. Thread-safe.
class ModelStats {
 public:
  void RecordSuccess(int64_t batch_size, std::chrono::nanoseconds total,
                     std::chrono::nanoseconds queue, const ComputeTimes& compute);
  void RecordFailure(const absl::Status& status, std::chrono::nanoseconds total);
  void RecordTokens(int64_t tokens, int64_t truncated_inputs);
  void RecordCacheLookup(bool hit, std::chrono::nanoseconds time);
  void RecordRun(int64_t batch_size, const ComputeTimes& compute);
  // Takes a delta rather than a total, because during a reload two queues report here.
  void AddWaiting(int64_t requests) { waiting_.fetch_add(requests, std::memory_order_relaxed); }
  // Calls `update` under a lock, so it must be brief.
  void UpdateGeneration(absl::FunctionRef<void(GenerationTotals&)> update);

  ModelTotals Totals() const;
  NodeProfiler& profiler() { return profiler_; }

 private:
  // Each thread writes to one shard, so that requests on many cores seldom share a lock.
  struct alignas(64) Shard {
    mutable absl::Mutex mutex;
    ModelTotals totals ABSL_GUARDED_BY(mutex);
  };

  Shard& ThisThreadsShard();

  std::array<Shard, 16> shards_;
  std::atomic<int64_t> waiting_ = 0;
  mutable absl::Mutex generation_mutex_;
  std::optional<GenerationTotals> generation_ ABSL_GUARDED_BY(generation_mutex_);
  NodeProfiler profiler_;
};

}  // namespace onnxd
