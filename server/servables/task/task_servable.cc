#include "server/servables/task/task_servable.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "server/servables/graph/request_queue.h"
#include "server/servables/task/task_job.h"
#include "server/servables/task/task_signature.h"

namespace onnxd {
namespace {

using Clock = Runnable::Clock;

// A step ends after this long, or after one item if that takes longer.
constexpr std::chrono::milliseconds kStepTime{2};
// While jobs wait, a step stays scheduled, since the scheduler calls Expire only then.
constexpr std::chrono::milliseconds kIdleStepTime{100};

// The graph is given only enough items to keep its threads busy and its batches full, so that a
// small request does not wait behind the whole of a large one. A sentence has the load 1.
constexpr int64_t kLoadPerThread = 64;
constexpr int64_t kTokensPerLoad = 32;
constexpr int64_t kImageLoad = 16;

// A job and its progress. The servable's mutex guards all but `job`.
struct Pending {
  Pending(const Task& task, InferRequest request, std::unique_ptr<ReplySink> reply_sink)
      : job(task, std::move(request)), sink(std::move(reply_sink)) {}

  TaskJob job;
  std::unique_ptr<ReplySink> sink;
  size_t examined = 0;
  size_t fed = 0;
  // Its items that a worker or the graph has now. They borrow from the request, so the reply waits.
  int64_t busy = 0;
  absl::Status status;
  const Clock::time_point arrival = Clock::now();
  Clock::time_point first_run = Clock::time_point::max();
};
using PendingPtr = std::shared_ptr<Pending>;

// One item to examine or, if it has a load, to give to the graph.
struct Work {
  PendingPtr pending;
  size_t item = 0;
  int64_t load = 0;
};

// Jobs take turns, one item at a time: first to be examined, and then to be fed to the graph.
class TaskServable final : public Servable,
                           public Runnable,
                           public std::enable_shared_from_this<TaskServable> {
 public:
  TaskServable(Task task, std::shared_ptr<Servable> graph, Scheduler& scheduler)
      : task_(std::move(task)),
        graph_(std::move(graph)),
        signature_(TaskSignature(task_.info, graph_->signature())),
        scheduler_(scheduler),
        policy_(signature_, scheduler.options()),
        max_load_(kLoadPerThread * scheduler.options().threads) {}

  const ServingConfig& signature() const override { return signature_; }
  int64_t resident_bytes() const override { return graph_->resident_bytes(); }
  const TaskInfo* task() const override { return &task_.info; }

  void Submit(InferRequest request, std::unique_ptr<ReplySink> sink) override {
    if (!IsForTask(request)) return graph_->Submit(std::move(request), std::move(sink));
    const auto pending = std::make_shared<Pending>(task_, std::move(request), std::move(sink));
    absl::Status status = pending->job.Start();
    if (status.ok()) status = Enqueue(pending);
    if (!status.ok()) return pending->sink->Finish(status);
    ScheduleStep();
  }

  void Step(StepContext& context) override {
    std::vector<std::pair<Work, InferRequest>> for_graph;
    std::vector<PendingPtr> finished;
    if (std::optional<Work> work = TakeWork()) {
      // Other workers can decode images meanwhile.
      if (TakesImages(task_.info.kind)) ScheduleStep();
      const Clock::time_point end = Clock::now() + kStepTime;
      constexpr double kOneThreadSeconds = 1e-6;
      context.RunWithThreads(kOneThreadSeconds, /*waiting=*/0, [&](int /*threads*/) {
        for (; work; work = Clock::now() < end ? TakeWork() : std::nullopt) {
          Do(*work, for_graph, finished);
        }
      });
    }
    for (auto& [work, request] : for_graph) {
      graph_->Submit(std::move(request),
                     std::make_unique<ItemSink>(shared_from_this(), std::move(work)));
    }
    for (const PendingPtr& pending : finished) Reply(*pending);
    ScheduleStep();
  }

  void Expire(Clock::time_point now, const absl::Status& reason) override {
    std::vector<PendingPtr> finished;
    {
      const absl::MutexLock lock(mutex_);
      for (const PendingPtr& pending : std::vector(jobs_.begin(), jobs_.end())) {
        const InferRequest& request = pending->job.request();
        absl::Status status = reason;
        status.Update(request.control.Check());
        if (pending->fed == 0 && now >= policy_.ExpiryOf(pending->arrival, request.timeout)) {
          status.Update(absl::UnavailableError("Request timeout expired"));
        }
        if (!status.ok() && Advance(pending, status)) finished.push_back(pending);
      }
    }
    for (const PendingPtr& pending : finished) Reply(*pending);
  }

 private:
  class ItemSink final : public ReplySink {
   public:
    ItemSink(std::shared_ptr<TaskServable> servable, Work work)
        : servable_(std::move(servable)), work_(std::move(work)) {}

    void Finish(absl::StatusOr<InferResult> result) override {
      if (!result.ok()) return servable_->EndRun(work_, result.status(), Clock::time_point::max());
      servable_->EndRun(work_, work_.pending->job.Accept(work_.item, result->outputs),
                        submitted_ + result->queue_time);
    }

   private:
    const std::shared_ptr<TaskServable> servable_;
    const Work work_;
    const Clock::time_point submitted_ = Clock::now();
  };

  // A graph may have an input of the same name, such as "image", but then not of strings.
  bool IsForTask(const InferRequest& request) const {
    return std::ranges::any_of(request.inputs, [&](const NamedValue& input) {
      const auto has_it = [&](const std::vector<TensorConfig>& inputs) {
        return std::ranges::count(inputs, input.name, &TensorConfig::name) > 0;
      };
      return has_it(task_.info.inputs) &&
             (input.value.dtype() == DType::kString || !has_it(graph_->signature().inputs));
    });
  }

  absl::Status Enqueue(const PendingPtr& pending) ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(mutex_);
    if (std::ssize(to_examine_) + std::ssize(to_feed_) >= policy_.settings.max_queue_size) {
      return policy_.QueueFullError();
    }
    jobs_.insert(pending);
    Push(pending, to_examine_);
    return absl::OkStatus();
  }

  // Puts the job behind those that are at least as urgent.
  void Push(const PendingPtr& pending, std::deque<PendingPtr>& queue) const {
    const auto level = [&](const PendingPtr& each) {
      return policy_.LevelOf(each->job.request().priority);
    };
    queue.insert(std::ranges::upper_bound(queue, level(pending), {}, level), pending);
  }

  bool CanFeed() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // Half of the graph's queue is left for requests with tensors.
    return !to_feed_.empty() && load_ < max_load_ &&
           2 * items_in_graph_ < policy_.settings.max_queue_size;
  }

  void ScheduleStep() ABSL_LOCKS_EXCLUDED(mutex_) {
    Clock::time_point when = Clock::now();
    {
      const absl::MutexLock lock(mutex_);
      if (jobs_.empty()) return;
      if (to_examine_.empty() && !CanFeed()) when += kIdleStepTime;
    }
    scheduler_.Schedule(shared_from_this(), when, /*cost_seconds=*/0);
  }

  std::optional<Work> TakeWork() ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(mutex_);
    // The two queues take turns, or slow images would keep new jobs from being examined.
    const bool feeds = CanFeed() && (to_examine_.empty() || !fed_last_);
    fed_last_ = feeds;
    std::deque<PendingPtr>& queue = feeds ? to_feed_ : to_examine_;
    if (queue.empty()) return std::nullopt;
    Work work{std::move(queue.front())};
    queue.pop_front();
    Pending& pending = *work.pending;
    ++pending.busy;
    // A job is out of the queue while an item is examined, so one worker examines it at a time.
    work.item = feeds ? pending.fed++ : pending.examined;
    if (!feeds) return work;
    work.load = TakesImages(task_.info.kind)
                    ? kImageLoad
                    : std::max<int64_t>(pending.job.TokensOf(work.item) / kTokensPerLoad, 1);
    load_ += work.load;
    ++items_in_graph_;
    if (pending.fed < pending.job.size()) Push(work.pending, to_feed_);
    return work;
  }

  void Do(const Work& work, std::vector<std::pair<Work, InferRequest>>& for_graph,
          std::vector<PendingPtr>& finished) ABSL_LOCKS_EXCLUDED(mutex_) {
    Pending& pending = *work.pending;
    absl::Status status;
    if (work.load == 0) {
      status = pending.job.Examine(work.item);
      if (status.ok() && work.item + 1 == pending.job.size()) pending.job.SortByLength();
    } else if (auto request = pending.job.GraphRequest(work.item); request.ok()) {
      for_graph.emplace_back(work, *std::move(request));
      return;
    } else {
      status = request.status();
    }
    const absl::MutexLock lock(mutex_);
    if (work.load == 0 && status.ok() && pending.status.ok()) {
      if (++pending.examined < pending.job.size()) {
        Push(work.pending, to_examine_);
      } else if (pending.job.runs_graph()) {
        Push(work.pending, to_feed_);
      }
    }
    if (EndWork(work, status)) finished.push_back(work.pending);
  }

  void EndRun(const Work& work, const absl::Status& status, Clock::time_point start)
      ABSL_LOCKS_EXCLUDED(mutex_) {
    bool finished = false;
    bool can_feed_again = false;
    {
      const absl::MutexLock lock(mutex_);
      work.pending->first_run = std::min(work.pending->first_run, start);
      const bool could_feed = CanFeed();
      finished = EndWork(work, status);
      can_feed_again = !could_feed && CanFeed();
    }
    if (can_feed_again) ScheduleStep();
    if (finished) Reply(*work.pending);
  }

  bool EndWork(const Work& work, const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    --work.pending->busy;
    load_ -= work.load;
    if (work.load > 0) --items_in_graph_;
    return Advance(work.pending, status);
  }

  // Stops the job if `status` is an error. Returns true if the caller must now reply to it.
  bool Advance(const PendingPtr& pending, const absl::Status& status)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!status.ok() && pending->status.ok()) {
      pending->status = status;
      pending->job.Stop();
      std::erase(to_examine_, pending);
      std::erase(to_feed_, pending);
    }
    const size_t done = pending->job.runs_graph() ? pending->fed : pending->examined;
    if (pending->busy > 0 || (pending->status.ok() && done < pending->job.size())) return false;
    jobs_.erase(pending);
    return true;
  }

  void Reply(Pending& pending) const {
    const std::unique_ptr<ReplySink> sink = std::move(pending.sink);
    if (!pending.status.ok()) return sink->Finish(pending.status);
    const auto labels = signature_.parameters.find(std::string(kScoreLabelsParameter));
    absl::StatusOr<InferResult> result = pending.job.Result(
        labels == signature_.parameters.end() ? std::string_view() : labels->second);
    if (result.ok()) {
      const Clock::time_point now = Clock::now();
      const Clock::time_point start = std::min(pending.first_run, now);
      result->queue_time = start - pending.arrival;
      result->compute.infer = now - start;
    }
    sink->Finish(std::move(result));
  }

  const Task task_;
  const std::shared_ptr<Servable> graph_;
  const ServingConfig signature_;
  Scheduler& scheduler_;
  const QueuePolicy policy_;
  const int64_t max_load_;

  absl::Mutex mutex_;
  // Every job that has not been answered.
  absl::flat_hash_set<PendingPtr> jobs_ ABSL_GUARDED_BY(mutex_);
  std::deque<PendingPtr> to_examine_ ABSL_GUARDED_BY(mutex_);
  std::deque<PendingPtr> to_feed_ ABSL_GUARDED_BY(mutex_);
  bool fed_last_ ABSL_GUARDED_BY(mutex_) = false;
  // The items that are on their way through the graph, and their load.
  int64_t items_in_graph_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t load_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

std::shared_ptr<Servable> MakeTaskServable(Task task, std::shared_ptr<Servable> graph,
                                           Scheduler& scheduler) {
  return std::make_shared<TaskServable>(std::move(task), std::move(graph), scheduler);
}

}  // namespace onnxd
