#include "server/servables/graph/model_queue.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_format.h"
#include "engine/base/memory.h"
#include "server/servables/graph/batch.h"

namespace onnxd {
namespace {

using std::chrono::microseconds;

// Gives the ticket its refusal, if it should not run any more.
bool IsDead(Ticket& ticket, Ticket::Clock::time_point now) {
  ticket.refusal = now >= ticket.expiry ? absl::UnavailableError("Request timeout expired")
                                        : ticket.job.control.Check();
  return !ticket.refusal.ok();
}

}  // namespace

RunControl::Clock::time_point DeadlineAfter(RunControl::Clock::time_point start,
                                            microseconds wait) {
  const bool limited = wait.count() > 0 && wait < std::chrono::years(1);
  return limited ? start + wait : RunControl::Clock::time_point::max();
}

ModelQueue::ModelQueue(const Model& model, const ServingConfig& config,
                       const SchedulerOptions& options)
    : model_(model),
      settings_(config.dynamic_batching.value_or(DynamicBatching{})),
      has_batch_axis_(config.max_batch_size > 0),
      max_rows_(has_batch_axis_ && options.max_batch_rows > 1 ? config.max_batch_size
                                                              : options.max_batch_rows),
      enough_rows_(max_rows_),
      delay_(settings_.max_queue_delay_microseconds > 0
                 ? microseconds(settings_.max_queue_delay_microseconds)
                 : options.batch_delay) {
  if (settings_.max_queue_size <= 0) settings_.max_queue_size = options.max_queue_size;
  for (const int preferred : settings_.preferred_batch_sizes) {
    enough_rows_ = std::min<int64_t>(enough_rows_, preferred);
  }
}

std::unique_ptr<Ticket> ModelQueue::Admit(Job job) const {
  auto ticket = std::make_unique<Ticket>();
  ticket->arrival = Clock::now();
  ticket->expiry = DeadlineAfter(
      ticket->arrival,
      job.timeout.count() > 0 ? job.timeout : microseconds(settings_.default_timeout_microseconds));

  constexpr uint64_t kLeastUrgent = std::numeric_limits<uint64_t>::max();
  const uint64_t levels = settings_.priority_levels > 0 ? settings_.priority_levels : kLeastUrgent;
  const uint64_t usual =
      settings_.default_priority_level > 0 ? settings_.default_priority_level : levels;
  ticket->rank.first = job.priority > 0 && job.priority <= levels ? job.priority : usual;

  if (const int64_t rows = MergeableRows(model_, job); rows > 0) {
    ticket->rows = rows;
    ticket->mergeable = rows < max_rows_;
  } else if (has_batch_axis_ && !job.inputs.empty() && job.inputs[0].value.tensor().rank() > 0) {
    ticket->rows = job.inputs[0].value.tensor().dim(0);
  }
  for (const NamedValue& input : job.inputs) ticket->work += input.value.tensor().size();
  ticket->job = std::move(job);
  return ticket;
}

void ModelQueue::Push(std::unique_ptr<Ticket> ticket, Tickets& refused) {
  Return(std::move(ticket));
  if (std::ssize(waiting_) <= settings_.max_queue_size) return;
  MoveOut(std::prev(waiting_.end()), refused);
  refused.back()->refusal = absl::UnavailableError(absl::StrFormat(
      "Exceeds maximum queue size: %d requests wait for this model already (--max-queue-size, or "
      "max_queue_size in its config)",
      settings_.max_queue_size));
}

void ModelQueue::Return(std::unique_ptr<Ticket> ticket) {
  if (ticket->rank.second == 0) ticket->rank.second = ++arrivals_;
  const auto rank = ticket->rank;
  waiting_.emplace(rank, std::move(ticket));
  stats_.SetWaiting(std::ssize(waiting_));
}

ModelQueue::Waiting::iterator ModelQueue::MoveOut(Waiting::iterator position, Tickets& to) {
  to.push_back(std::move(position->second));
  stats_.SetWaiting(std::ssize(waiting_) - 1);
  return waiting_.erase(position);
}

void ModelQueue::Sweep(Clock::time_point now, const absl::Status& reason, Tickets& refused) {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    next->second->refusal = reason;
    next = !reason.ok() || IsDead(*next->second, now) ? MoveOut(next, refused) : std::next(next);
  }
}

ModelQueue::Clock::time_point ModelQueue::ReadyTime() const {
  const Ticket& first = *waiting_.begin()->second;
  if (delay_.count() == 0 || !first.mergeable) return first.arrival;
  int64_t rows = 0;
  for (const auto& [rank, ticket] : waiting_) {
    rows += ticket->rows;
    if (rows >= enough_rows_) return first.arrival;
  }
  return DeadlineAfter(first.arrival, delay_);
}

Tickets ModelQueue::Take(Clock::time_point now, int free_threads, Tickets& refused) {
  Tickets run;
  while (!empty() && IsDead(*waiting_.begin()->second, now)) MoveOut(waiting_.begin(), refused);
  if (empty()) return run;
  const int64_t share = CeilDiv(std::ssize(waiting_), free_threads);
  auto next = MoveOut(waiting_.begin(), run);
  const Ticket& first = *run.front();
  if (!first.mergeable || empty()) return run;

  // Whoever sets a delay has decided that merging pays.
  const int64_t limit =
      delay_.count() > 0 ? max_rows_ : std::min(share, costs_.NextBatchLimit(first.work));
  int64_t rows = first.rows;
  while (next != waiting_.end() && std::ssize(run) < limit && rows < max_rows_) {
    Ticket& other = *next->second;
    if (!other.mergeable || rows + other.rows > max_rows_ || !CanMerge(first.job, other.job)) {
      ++next;
    } else if (IsDead(other, now)) {
      next = MoveOut(next, refused);
    } else {
      rows += other.rows;
      next = MoveOut(next, run);
    }
  }
  return run;
}

bool ModelQueue::IsInstant(const Ticket& ticket) const {
  constexpr double kInstantSeconds = 50e-6;
  const double seconds = costs_.Estimate(1, ticket.work);
  return seconds > 0 && seconds < kInstantSeconds && !(ticket.mergeable && delay_.count() > 0);
}

}  // namespace onnxd
