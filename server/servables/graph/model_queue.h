#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "server/config/serving_config.h"
#include "server/metrics/model_stats.h"
#include "server/scheduler/scheduler_options.h"
#include "server/servables/graph/job.h"
#include "server/servables/graph/run_costs.h"

namespace onnxd {

// A job, with what the scheduler knows of it.
struct Ticket {
  using Clock = RunControl::Clock;

  Job job;
  // The priority, then the order of arrival.
  std::pair<uint64_t, uint64_t> rank;
  Clock::time_point arrival;
  // When its wait times out.
  Clock::time_point expiry;
  // For the statistics.
  int64_t rows = 1;
  double work = 1;
  bool mergeable = false;
  // Set when it leaves the queue without a run.
  absl::Status refusal;
};
using Tickets = std::vector<std::unique_ptr<Ticket>>;

// The requests that wait for one version of a model, and the rules for their order and merging.
// The scheduler's lock guards all but Admit, model and stats.
class ModelQueue {
 public:
  using Clock = RunControl::Clock;

  // `model` must outlive the jobs.
  ModelQueue(const Model& model, const ServingConfig& config, const SchedulerOptions& options);

  std::unique_ptr<Ticket> Admit(Job job) const;

  // If the queue is then too long, its least urgent and latest ticket goes to `refused`.
  void Push(std::unique_ptr<Ticket> ticket, Tickets& refused);
  // Takes back a ticket whose run came to nothing, in its old place and however long the queue is.
  void Return(std::unique_ptr<Ticket> ticket);
  // Moves out the tickets that are cancelled or expired or, unless `reason` is OK, all.
  void Sweep(Clock::time_point now, const absl::Status& reason, Tickets& refused);

  bool empty() const { return waiting_.empty(); }
  // When its next run should start: at once, unless a batch delay is set. It must not be empty.
  Clock::time_point ReadyTime() const;
  // The tickets of the next run, leaving a share for each of the other `free_threads`. There are
  // none if all that waited were refused.
  Tickets Take(Clock::time_point now, int free_threads, Tickets& refused);

  // Whether it is quicker to run this than to wake a thread for it.
  bool IsInstant(const Ticket& ticket) const;

  const Model& model() const { return model_; }
  ModelStats& stats() { return stats_; }
  RunCosts& costs() { return costs_; }
  // The thread time that it has had, on the scheduler's clock.
  double& service() { return service_; }

 private:
  using Waiting = std::map<std::pair<uint64_t, uint64_t>, std::unique_ptr<Ticket>>;

  Waiting::iterator MoveOut(Waiting::iterator position, Tickets& to);

  const Model& model_;
  DynamicBatching settings_;
  bool has_batch_axis_;
  int64_t max_rows_;
  // With a delay: the rows that are not worth waiting beyond.
  int64_t enough_rows_;
  std::chrono::microseconds delay_;

  Waiting waiting_;
  uint64_t arrivals_ = 0;
  double service_ = 0;
  RunCosts costs_;
  ModelStats stats_;
};

// `start` + `wait`, where a wait of zero, or of years, means no limit.
RunControl::Clock::time_point DeadlineAfter(RunControl::Clock::time_point start,
                                            std::chrono::microseconds wait);

}  // namespace onnxd
