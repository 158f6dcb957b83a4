// The requests that wait for one version of a graph model, and the rules for their order, their
// limits and their merging.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "server/config/serving_config.h"
#include "server/metrics/model_stats.h"
#include "server/scheduler/scheduler_options.h"
#include "server/servables/graph/queued_request.h"

namespace onnxd {

// What a model's config and the server's flags say about its queue. Immutable.
struct QueuePolicy {
  QueuePolicy(const ServingConfig& config, const SchedulerOptions& options);

  // Fills in the request's arrival, expiry, priority and sizes, and whether it may be merged.
  // `priority` and `timeout` are as in InferRequest.
  void Classify(const Model& model, uint64_t priority, std::chrono::microseconds timeout,
                QueuedRequest& request) const;

  // A request's place among the priorities, lowest first, and when it times out in the queue.
  uint64_t LevelOf(uint64_t priority) const;
  RunControl::Clock::time_point ExpiryOf(RunControl::Clock::time_point arrival,
                                         std::chrono::microseconds timeout) const;
  absl::Status QueueFullError() const;

  // Its max_queue_size is always set.
  DynamicBatching settings;
  bool has_batch_axis;
  int64_t max_batch_size;
  // When there is a batch delay, a batch of this size starts without waiting for it.
  int64_t preferred_batch_size;
  std::chrono::microseconds delay;
};

// The most that one run may take from the queue, apart from the policy's batch size.
struct BatchLimit {
  int64_t requests = std::numeric_limits<int64_t>::max();
  int64_t tokens = std::numeric_limits<int64_t>::max();
};

// Not thread-safe. Requests that are refused go to `refused`, with their refusal set, so that the
// caller can answer them once it holds no lock.
class RequestQueue {
 public:
  using Clock = RunControl::Clock;

  // `policy` and `stats` must outlive the queue.
  RequestQueue(const QueuePolicy& policy, ModelStats& stats) : policy_(policy), stats_(stats) {}

  // If the queue is then too long, or holds too much memory, the newest request of the lowest
  // priority is refused.
  void Push(std::unique_ptr<QueuedRequest> request, QueuedRequests& refused);
  // Puts a request whose run failed back in its old position, ignoring the queue's limits.
  void Requeue(std::unique_ptr<QueuedRequest> request);
  // Refuses cancelled and expired requests, or all requests if `reason` is not OK.
  void Expire(Clock::time_point now, const absl::Status& reason, QueuedRequests& refused);
  // Like Expire, but only for the requests at the front of the queue.
  void ExpireFront(Clock::time_point now, QueuedRequests& refused);

  bool empty() const { return waiting_.empty(); }
  int64_t size() const { return std::ssize(waiting_); }
  int64_t tokens() const { return tokens_; }

  // The methods below require a non-empty queue.
  QueuedRequest& front() const { return *waiting_.begin()->second; }
  // When its next run should start. That is the minimum, unless requests wait for a batch delay or
  // for memory.
  Clock::time_point ReadyTime() const;

  using Filter = absl::FunctionRef<bool(const QueuedRequest&)>;

  // A request that waits for memory and whose retry has begun with this call, or else the first one
  // that is due and passes `may_run`. Null if there is none.
  QueuedRequest* Choose(Clock::time_point now, Filter may_run);
  // `first`, and the requests that pass `may_run` and can be merged with it, up to `limit` in all.
  QueuedRequests TakeBatch(const QueuedRequest& first, Clock::time_point now, BatchLimit limit,
                           Filter may_run);

 private:
  using Waiting = std::map<std::pair<uint64_t, uint64_t>, std::unique_ptr<QueuedRequest>>;

  Waiting::iterator MoveOut(Waiting::iterator position, QueuedRequests& to);
  // The first request that does not wait for memory, and when its batch delay ends.
  Waiting::const_iterator FirstFresh() const;
  Clock::time_point FreshReadyTime() const;
  absl::Status CheckLimits();
  bool LeavesMemoryForOthers();

  const QueuePolicy& policy_;
  ModelStats& stats_;
  Waiting waiting_;
  uint64_t arrivals_ = 0;
  int64_t input_bytes_ = 0;
  int64_t tokens_ = 0;
  Clock::time_point next_reclaim_;
};

// The tensor's size, with the characters of its strings.
int64_t BytesOf(const Tensor& tensor);
// The refusal of a request because those in the queue hold too much memory.
absl::Status QueueMemoryError(int64_t held_bytes);

// `start` + `wait`, where a wait of zero, or of years, means no limit.
RunControl::Clock::time_point DeadlineAfter(RunControl::Clock::time_point start,
                                            std::chrono::microseconds wait);

}  // namespace onnxd
