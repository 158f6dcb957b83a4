#include "server/servables/graph/request_queue.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_format.h"
#include "engine/base/evictor.h"
#include "engine/base/memory.h"
#include "engine/base/text.h"
#include "server/servables/graph/batch.h"

namespace onnxd {
namespace {

using std::chrono::microseconds;

// This many requests may wait whatever their size. At the default --max-request-bytes that is at
// most half of the budget.
constexpr int64_t kAlwaysAdmitted = 4;

// Sets the request's refusal if it should not run any more.
bool HasExpired(QueuedRequest& request, RunControl::Clock::time_point now) {
  request.refusal = now >= request.expiry ? absl::UnavailableError("Request timeout expired")
                                          : request.control.Check();
  return !request.refusal.ok();
}

}  // namespace

int64_t BytesOf(const Tensor& tensor) {
  int64_t bytes = tensor.byte_size();
  if (tensor.dtype() != DType::kString) return bytes;
  for (int64_t i = 0; i < tensor.size(); ++i) bytes += std::ssize(tensor.data<std::string>()[i]);
  return bytes;
}

absl::Status QueueMemoryError(int64_t held_bytes) {
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the requests that wait for this model hold %s, and the rest of the %s that --memory-budget "
      "allows is kept for runs and other models",
      HumanBytes(held_bytes), HumanBytes(MemoryBudget())));
}

RunControl::Clock::time_point DeadlineAfter(RunControl::Clock::time_point start,
                                            microseconds wait) {
  const bool limited = wait.count() > 0 && wait < std::chrono::years(1);
  return limited ? start + wait : RunControl::Clock::time_point::max();
}

QueuePolicy::QueuePolicy(const ServingConfig& config, const SchedulerOptions& options)
    : settings(config.dynamic_batching.value_or(DynamicBatching{})),
      has_batch_axis(config.max_batch_size > 0),
      max_batch_size(has_batch_axis && options.max_batch_rows > 1 ? config.max_batch_size
                                                                  : options.max_batch_rows),
      preferred_batch_size(max_batch_size),
      delay(settings.max_queue_delay_microseconds > 0
                ? microseconds(settings.max_queue_delay_microseconds)
                : options.batch_delay) {
  if (settings.max_queue_size <= 0) settings.max_queue_size = options.max_queue_size;
  for (const int preferred : settings.preferred_batch_sizes) {
    preferred_batch_size = std::min<int64_t>(preferred_batch_size, preferred);
  }
}

uint64_t QueuePolicy::LevelOf(uint64_t priority) const {
  constexpr uint64_t kLeastUrgent = std::numeric_limits<uint64_t>::max();
  const uint64_t levels = settings.priority_levels > 0 ? settings.priority_levels : kLeastUrgent;
  const uint64_t usual =
      settings.default_priority_level > 0 ? settings.default_priority_level : levels;
  return priority > 0 && priority <= levels ? priority : usual;
}

RunControl::Clock::time_point QueuePolicy::ExpiryOf(RunControl::Clock::time_point arrival,
                                                    microseconds timeout) const {
  return DeadlineAfter(
      arrival, timeout.count() > 0 ? timeout : microseconds(settings.default_timeout_microseconds));
}

absl::Status QueuePolicy::QueueFullError() const {
  return absl::UnavailableError(absl::StrFormat(
      "Exceeds maximum queue size: %d requests wait for this model already (--max-queue-size, or "
      "max_queue_size in its config)",
      settings.max_queue_size));
}

void QueuePolicy::Classify(const Model& model, uint64_t priority, microseconds timeout,
                           QueuedRequest& request) const {
  request.arrival = RunControl::Clock::now();
  request.expiry = ExpiryOf(request.arrival, timeout);
  request.rank.first = LevelOf(priority);

  const std::vector<NamedValue>& inputs = request.inputs;
  if (const int64_t batch_size = MergeableBatchSize(model, request); batch_size > 0) {
    request.batch_size = batch_size;
    request.mergeable = batch_size < max_batch_size;
  } else if (has_batch_axis && !inputs.empty() && inputs[0].value.tensor().rank() > 0) {
    request.batch_size = inputs[0].value.tensor().dim(0);
  }
  request.tokens = PackableTokens(model, request);
  if (request.tokens > 0) request.mergeable = request.batch_size < max_batch_size;
  for (const NamedValue& input : inputs) {
    const Tensor& tensor = input.value.tensor();
    if (!tensor) continue;
    request.work += tensor.size();
    request.input_bytes += BytesOf(tensor);
  }
}

void RequestQueue::Push(std::unique_ptr<QueuedRequest> request, QueuedRequests& refused) {
  Requeue(std::move(request));
  absl::Status limits = CheckLimits();
  if (limits.ok()) return;
  MoveOut(std::prev(waiting_.end()), refused);
  refused.back()->refusal = std::move(limits);
}

absl::Status RequestQueue::CheckLimits() {
  if (size() > policy_.settings.max_queue_size) return policy_.QueueFullError();
  if (size() <= kAlwaysAdmitted || LeavesMemoryForOthers()) return absl::OkStatus();
  return QueueMemoryError(input_bytes_);
}

// A queue may hold as much memory as is still free. So one flooded model takes half of what the
// weights and runs leave, two take a third each, and some is always left.
bool RequestQueue::LeavesMemoryForOthers() {
  if (input_bytes_ <= ObtainableMemory()) return true;
  // Idle arenas and plans count as in use until a reservation needs their memory. Other models must
  // then plan again, so a flood may cause that only once a second.
  const Clock::time_point now = Clock::now();
  if (now < next_reclaim_) return false;
  next_reclaim_ = now + std::chrono::seconds(1);
  return Reservation::Make(input_bytes_).ok();
}

void RequestQueue::Requeue(std::unique_ptr<QueuedRequest> request) {
  if (request->rank.second == 0) request->rank.second = ++arrivals_;
  // Those that wait for memory come before every priority, which starts at 1.
  if (request->memory_wait != nullptr) request->rank.first = 0;
  input_bytes_ += request->input_bytes;
  tokens_ += request->tokens;
  const auto rank = request->rank;
  waiting_.emplace(rank, std::move(request));
  stats_.AddWaiting(1);
}

RequestQueue::Waiting::iterator RequestQueue::MoveOut(Waiting::iterator position,
                                                      QueuedRequests& to) {
  input_bytes_ -= position->second->input_bytes;
  tokens_ -= position->second->tokens;
  to.push_back(std::move(position->second));
  stats_.AddWaiting(-1);
  return waiting_.erase(position);
}

void RequestQueue::Expire(Clock::time_point now, const absl::Status& reason,
                          QueuedRequests& refused) {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    next->second->refusal = reason;
    const bool expired = !reason.ok() || HasExpired(*next->second, now);
    next = expired ? MoveOut(next, refused) : std::next(next);
  }
}

void RequestQueue::ExpireFront(Clock::time_point now, QueuedRequests& refused) {
  while (!empty() && HasExpired(front(), now)) MoveOut(waiting_.begin(), refused);
}

RequestQueue::Waiting::const_iterator RequestQueue::FirstFresh() const {
  return waiting_.lower_bound({1, 0});
}

RequestQueue::Clock::time_point RequestQueue::FreshReadyTime() const {
  const auto fresh = FirstFresh();
  if (fresh == waiting_.end()) return Clock::time_point::max();
  const QueuedRequest& first = *fresh->second;
  if (policy_.delay.count() == 0 || !first.mergeable) return Clock::time_point::min();
  int64_t samples = 0;
  for (auto next = fresh; next != waiting_.end(); ++next) {
    samples += next->second->batch_size;
    if (samples >= policy_.preferred_batch_size) return Clock::time_point::min();
  }
  return DeadlineAfter(first.arrival, policy_.delay);
}

RequestQueue::Clock::time_point RequestQueue::ReadyTime() const {
  Clock::time_point time = FreshReadyTime();
  for (auto next = waiting_.begin(), fresh = FirstFresh(); next != fresh; ++next) {
    time = std::min(time, next->second->memory_wait->retry_time());
  }
  return time;
}

QueuedRequest* RequestQueue::Choose(Clock::time_point now, Filter may_run) {
  const bool fresh_are_due = FreshReadyTime() <= now;
  for (const auto& [rank, request] : waiting_) {
    MemoryWait* const wait = request->memory_wait.get();
    if (wait == nullptr && !fresh_are_due) break;
    if (wait != nullptr ? wait->retry_time() <= now && wait->TryBeginRetry() : may_run(*request)) {
      return request.get();
    }
  }
  return nullptr;
}

QueuedRequests RequestQueue::TakeBatch(const QueuedRequest& first, Clock::time_point now,
                                       BatchLimit limit, Filter may_run) {
  QueuedRequests batch;
  auto next = MoveOut(waiting_.find(first.rank), batch);
  if (!first.mergeable) return batch;
  int64_t samples = first.batch_size;
  int64_t tokens = first.tokens;
  while (next != waiting_.end() && std::ssize(batch) < limit.requests &&
         samples < policy_.max_batch_size) {
    QueuedRequest& other = *next->second;
    if (!other.mergeable || samples + other.batch_size > policy_.max_batch_size ||
        !CanMerge(first, other) || !may_run(other) || HasExpired(other, now)) {
      ++next;
    } else if (tokens + other.tokens > limit.tokens) {
      break;
    } else {
      samples += other.batch_size;
      tokens += other.tokens;
      next = MoveOut(next, batch);
    }
  }
  return batch;
}

}  // namespace onnxd
