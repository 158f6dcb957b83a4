#include "server/servables/graph/graph_servable.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/runtime/token_budget.h"
#include "server/common/allocator.h"
#include "server/servables/graph/graph_run.h"
#include "server/servables/graph/request_queue.h"
#include "server/servables/graph/run_costs.h"
#include "server/servables/graph/wire_shapes.h"
#include "server/servables/transient_faults.h"

namespace onnxd {
namespace {

// A request that should take less than this runs inline: on the thread that submits it, since
// waking a worker would take longer.
constexpr double kInlineSeconds = 50e-6;
// An inline run that exceeds this is stopped, and restarted on a worker.
constexpr std::chrono::milliseconds kInlineLimit{2};
// Recording a cost takes the lock, so only one inline run in this many does.
constexpr unsigned kInlineRunsPerCost = 8;

// While some request waits for memory, those that need over 1/64 of the budget hold back, and ask
// again every 2 ms.
constexpr int64_t kLargeShareOfBudget = 64;
constexpr std::chrono::milliseconds kHoldBackTime{2};
// Small inputs can ask for much memory too. So requests to the same model with at least half the
// work of one that waits also hold back, but only for this long after each of its counted failures.
constexpr std::chrono::milliseconds kSimilarHoldBackTime{500};

// A packed run of fewer tokens than this spends too much of its time reading the weights.
constexpr int64_t kEfficientTokens = 128;

constexpr double kAnyWork = std::numeric_limits<double>::max();

double Seconds(std::chrono::duration<double> duration) { return duration.count(); }

void Refuse(const QueuedRequests& refused) {
  for (const auto& request : refused) request->sink->Finish(request->refusal);
}

// A stateless graph can run a request twice without harm, which this relies on for failed batches,
// for inline runs that prove long, and for runs that lacked memory.
class GraphServable final : public Servable,
                            public Runnable,
                            public std::enable_shared_from_this<GraphServable> {
 public:
  GraphServable(std::shared_ptr<const Model> model, ServingConfig config, Scheduler& scheduler,
                std::shared_ptr<ModelStats> stats)
      : model_(std::move(model)),
        shapes_(*model_, std::move(config)),
        scheduler_(scheduler),
        stats_(std::move(stats)),
        policy_(shapes_.config(), scheduler.options()),
        queue_(policy_, *stats_) {}

  const ServingConfig& signature() const override { return shapes_.config(); }
  int64_t resident_bytes() const override { return model_->report().summary.parameter_bytes; }

  void Submit(InferRequest request, std::unique_ptr<ReplySink> sink) override {
    auto queued = std::make_unique<QueuedRequest>();
    if (absl::Status status = Admit(request, *queued); !status.ok()) return sink->Finish(status);
    queued->sink = std::move(sink);
    if (MayRunInline(*queued)) return RunInline(std::move(queued));
    QueuedRequests refused;
    std::optional<NextStep> next;
    {
      const absl::MutexLock lock(mutex_);
      queue_.Push(std::move(queued), refused);
      next = PlanStep();
    }
    Schedule(next);
    Refuse(refused);
  }

  void Step(StepContext& context) override {
    QueuedRequests refused;
    std::optional<GraphRun> run;
    std::optional<NextStep> next;
    double cost = 0;
    int64_t left_waiting = 0;
    {
      const absl::MutexLock lock(mutex_);
      scheduled_for_.reset();
      const Clock::time_point now = Clock::now();
      // Expired requests are answered in a step of their own, so that they wait for no run.
      queue_.ExpireFront(now, refused);
      QueuedRequests batch;
      if (refused.empty()) batch = NextBatch(now, context.idle_workers());
      if (!batch.empty()) {
        run.emplace(std::move(batch));
        runs_.push_back(&*run);
        cost = costs_.Estimate(run->size(), run->work());
        left_waiting = queue_.size();
      }
      next = PlanStep();
    }
    Schedule(next);
    Refuse(refused);
    if (!run) return;
    const double cpu_seconds = context.RunWithThreads(cost, left_waiting, [&](int threads) {
      run->Execute(*model_, shapes_, scheduler_.options().max_run_time, threads,
                   stats_->profiler());
    });
    EndRun(*run, cpu_seconds);
  }

  void Expire(Clock::time_point now, const absl::Status& reason) override {
    QueuedRequests refused;
    bool step_now = false;
    {
      const absl::MutexLock lock(mutex_);
      stopped_.Update(reason);
      for (GraphRun* run : runs_) {
        if (!reason.ok() || run->Abandoned()) run->Stop();
      }
      queue_.Expire(now, reason, refused);
      if (!reason.ok()) scheduled_for_.reset();
      // The step that is scheduled may have been timed for a request that is gone.
      step_now = reason.ok() && !refused.empty();
      PublishInlineLimit();
    }
    if (step_now) scheduler_.Schedule(shared_from_this(), now, 0);
    Refuse(refused);
  }

 private:
  // The arguments of a call to Scheduler::Schedule, which must be made without the lock.
  struct NextStep {
    Clock::time_point when;
    double cost_seconds;
  };

  absl::Status Admit(InferRequest& request, QueuedRequest& queued) const {
    ASSIGN_OR_RETURN(queued.output_names, shapes_.ShapeRequest(request));
    RETURN_IF_ERROR(model_->Validate(request.inputs, queued.output_names));
    queued.inputs = std::move(request.inputs);
    queued.requested_outputs = std::move(request.outputs);
    queued.control = request.control;
    queued.uncounted = request.uncounted;
    policy_.Classify(*model_, request.priority, request.timeout, queued);
    return absl::OkStatus();
  }

  // Call after each change to the queue. Returns nullopt if a step is scheduled soon enough
  // already, so under load a request does not take the scheduler's lock.
  std::optional<NextStep> PlanStep() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    PublishInlineLimit();
    if (queue_.empty()) return std::nullopt;
    const Clock::time_point when = std::max(queue_.ReadyTime(), hold_back_until_);
    if (scheduled_for_ && *scheduled_for_ <= when) return std::nullopt;
    scheduled_for_ = when;
    return NextStep{when, costs_.Estimate(1, queue_.front().work)};
  }

  void Schedule(const std::optional<NextStep>& next) ABSL_LOCKS_EXCLUDED(mutex_) {
    if (next) scheduler_.Schedule(shared_from_this(), next->when, next->cost_seconds);
  }

  void PublishInlineLimit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const double seconds_per_work = costs_.Estimate(1, 1);
    const bool allowed = queue_.empty() && seconds_per_work > 0;
    inline_work_limit_.store(allowed ? kInlineSeconds / seconds_per_work : 0,
                             std::memory_order_relaxed);
  }

  bool MayRunInline(const QueuedRequest& request) const {
    return request.work < inline_work_limit_.load(std::memory_order_relaxed) &&
           !(request.mergeable && policy_.delay.count() > 0) && scheduler_.HasIdleWorker();
  }

  void RunInline(std::unique_ptr<QueuedRequest> request) {
    QueuedRequests requests;
    requests.push_back(std::move(request));
    GraphRun run(std::move(requests));
    run.Execute(*model_, shapes_, kInlineLimit, /*threads=*/1, stats_->profiler());
    scheduler_.AddBusyTime(run.elapsed());
    const bool too_long = absl::IsDeadlineExceeded(run.status());
    const bool again = too_long || LackedMemory(run);
    thread_local unsigned inline_runs = 0;
    if (again || (run.status().ok() && ++inline_runs % kInlineRunsPerCost == 0)) {
      std::optional<NextStep> next;
      {
        const absl::MutexLock lock(mutex_);
        if (too_long || !again) costs_.Record(1, run.work(), Seconds(run.elapsed()));
        if (again) RequeueSingly(run);
        next = PlanStep();
      }
      Schedule(next);
    }
    if (!again) run.Reply(*stats_);
  }

  // Empty if nothing may start now.
  QueuedRequests NextBatch(Clock::time_point now, int idle_workers)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (queue_.empty() || queue_.ReadyTime() > now) return {};
    const double work_limit = WorkThatMayRun(now);
    const auto may_run = [&](const QueuedRequest& request) {
      return work_limit == kAnyWork || (request.work < work_limit && !IsLarge(request));
    };
    const QueuedRequest* first = queue_.Choose(now, may_run);
    hold_back_until_ = first != nullptr ? Clock::time_point::min() : now + kHoldBackTime;
    if (first == nullptr) return {};
    return queue_.TakeBatch(*first, now, LimitFor(*first, idle_workers), may_run);
  }

  // A request with this much work or more could take the memory that an earlier one waits for.
  double WorkThatMayRun(Clock::time_point now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!MemoryWait::AnyInProcess()) return kAnyWork;
    const double by_outputs = LargeBytes() / std::max(output_bytes_per_work_, 1.0);
    const bool hold_similar = memory_waits_ > 0 && now < hold_similar_until_;
    return hold_similar ? std::min(by_outputs, waiting_work_ / 2) : by_outputs;
  }

  static int64_t LargeBytes() { return MemoryBudget() / kLargeShareOfBudget; }

  bool IsLarge(const QueuedRequest& request) const {
    return request.input_bytes > LargeBytes() ||
           model_->report().summary.activation_bytes >
               LargeBytes() / std::max<int64_t>(request.batch_size, 1);
  }

  // The most to merge with `first`, leaving part of the queue for each idle worker.
  BatchLimit LimitFor(const QueuedRequest& first, int idle_workers)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!first.mergeable || queue_.size() == 1) return {.requests = 1};
    // A configured batch delay means that the user wants batching, whatever the measured costs.
    if (policy_.delay.count() > 0) return {};
    if (first.tokens > 0) return {.tokens = TokenLimit(idle_workers)};
    return {.requests =
                std::min(CeilDiv(queue_.size(), idle_workers), costs_.NextBatchLimit(first.work))};
  }

  // Cuts the tokens that wait or run into one share for each worker, and one more. That last share
  // is ready when a run ends, while the clients that it answered prepare their next requests.
  int64_t TokenLimit(int idle_workers) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    int64_t tokens = queue_.tokens();
    for (const GraphRun* run : runs_) tokens += run->tokens();
    return std::clamp(tokens / (std::ssize(runs_) + idle_workers + 1), kEfficientTokens,
                      kPackedTokensPerThread);
  }

  static bool LackedMemory(const GraphRun& run) {
    return absl::IsResourceExhausted(run.status()) && IsMemoryShortage(run.status().message());
  }

  // Whether a run on a worker failed in a way that a retry may fix.
  bool PlanRerun(GraphRun& run) ABSL_LOCKS_EXCLUDED(mutex_) {
    if (run.status().ok()) return false;
    // Rerun a failed batch one request at a time, to find the request at fault.
    if (run.size() > 1) return true;
    if (!LackedMemory(run)) return false;
    std::unique_ptr<MemoryWait>& wait = run.front().memory_wait;
    if (wait == nullptr) wait = std::make_unique<MemoryWait>(memory_waits_);
    return wait->PlanRetry(run.elapsed(), scheduler_);
  }

  void RequeueSingly(GraphRun& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (std::unique_ptr<QueuedRequest>& request : run.ReleaseRequests()) {
      request->mergeable = false;
      queue_.Requeue(std::move(request));
    }
  }

  void EndRun(GraphRun& run, double cpu_seconds) ABSL_LOCKS_EXCLUDED(mutex_) {
    const bool again = PlanRerun(run);
    absl::Status stopped;
    std::optional<NextStep> next;
    {
      const absl::MutexLock lock(mutex_);
      std::erase(runs_, &run);
      stopped = stopped_;
      if (run.status().ok()) {
        costs_.Record(run.size(), run.work(), cpu_seconds);
        output_bytes_per_work_ = run.output_bytes() / run.work();
      }
      if (const MemoryWait* wait = run.front().memory_wait.get(); again && wait != nullptr) {
        hold_similar_until_ = wait->counted_failure() + kSimilarHoldBackTime;
        waiting_work_ = run.work();
      }
      if (again) RequeueSingly(run);
      next = PlanStep();
    }
    Schedule(next);
    if (again) return;
    run.ExplainStop(stopped, scheduler_.options().max_run_time);
    run.Reply(*stats_);
  }

  const std::shared_ptr<const Model> model_;
  const WireShapes shapes_;
  Scheduler& scheduler_;
  const std::shared_ptr<ModelStats> stats_;
  const QueuePolicy policy_;
  std::atomic<int> memory_waits_ = 0;
  // A request with less work than this may run inline. The limit is 0 while other requests wait.
  std::atomic<double> inline_work_limit_ = 0;

  absl::Mutex mutex_;
  RequestQueue queue_ ABSL_GUARDED_BY(mutex_);
  RunCosts costs_ ABSL_GUARDED_BY(mutex_);
  // The runs in progress on workers.
  std::vector<GraphRun*> runs_ ABSL_GUARDED_BY(mutex_);
  // The time of the step that has been asked for, until it begins.
  std::optional<Clock::time_point> scheduled_for_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point hold_back_until_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::min();
  // Of the latest run that succeeded.
  double output_bytes_per_work_ ABSL_GUARDED_BY(mutex_) = 0;
  // Of the latest request whose run lacked memory.
  double waiting_work_ ABSL_GUARDED_BY(mutex_) = 0;
  Clock::time_point hold_similar_until_ ABSL_GUARDED_BY(mutex_);
  // Not OK once the scheduler has been aborted.
  absl::Status stopped_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Servable> MakeGraphServable(std::shared_ptr<const Model> model,
                                            ServingConfig config, Scheduler& scheduler,
                                            std::shared_ptr<ModelStats> stats) {
  // Whoever drops the last reference also gives the model's memory back to the system.
  return std::shared_ptr<GraphServable>(
      new GraphServable(std::move(model), std::move(config), scheduler, std::move(stats)),
      [](const GraphServable* unused) {
        delete unused;
        PurgeFreedMemory();
      });
}

}  // namespace onnxd
