#include "server/lifecycle/shadows.h"

#include <future>
#include <system_error>

#include "engine/base/evictor.h"
#include "engine/base/memory.h"
#include "server/lifecycle/registry.h"
#include "server/lifecycle/version_slot.h"
#include "server/scheduler/scheduler.h"

namespace onnxd {
namespace {

using namespace std::chrono_literals;
using Clock = RunControl::Clock;

constexpr int kMaxCopies = 64;
constexpr int64_t kShareOfBudget = 16;
// A copy that is this old is dropped as soon as no worker is idle.
constexpr auto kMaxWaitForWorker = 100ms;
constexpr auto kLoadCheckInterval = 2ms;

// Whether a request failed for the server's load or for its client, and so says nothing about the
// version.
bool IsIncidental(const absl::Status& status) {
  return absl::IsCancelled(status) || absl::IsUnavailable(status);
}

int64_t BytesOf(const Tensor& tensor) { return tensor ? tensor.byte_size() : 0; }

bool CopyInputs(InferRequest& request) {
  for (NamedValue& input : request.inputs) {
    if (!input.value.is_tensor()) continue;
    absl::StatusOr<Tensor> copy = input.value.tensor().Copy();
    if (!copy.ok()) return false;
    input.value = *std::move(copy);
  }
  return true;
}

class PromiseSink final : public ReplySink {
 public:
  std::future<TimedAnswer> answer() { return answer_.get_future(); }

  void Finish(absl::StatusOr<InferResult> result) override {
    TimedAnswer answer{.time = Clock::now() - start_};
    if (result.ok()) {
      answer.outputs = std::move(result->outputs);
    } else {
      answer.outputs = result.status();
    }
    answer_.set_value(std::move(answer));
  }

 private:
  const Clock::time_point start_ = Clock::now();
  std::promise<TimedAnswer> answer_;
};

}  // namespace

std::unique_ptr<ShadowCopy> ShadowCopy::Of(const ModelVersionPtr& model,
                                           const InferRequest& request) {
  std::shared_ptr<Trial> trial = model->trial->Get();
  if (trial == nullptr || trial->plan().kind != TrialPlan::Kind::kShadow ||
      trial->active() != model->version || !request.malformed.ok() ||
      request.task.generation.stream || request.sequence.has_id()) {
    return nullptr;
  }
  return std::make_unique<ShadowCopy>(ShadowCopy{.trial = std::move(trial),
                                                 .live_model = model,
                                                 .request = {.model_name = model->name,
                                                             .inputs = request.inputs,
                                                             .outputs = request.outputs,
                                                             .task = request.task}});
}

bool Shadows::Capture(ShadowCopy& copy, const absl::StatusOr<InferResult>& live,
                      std::chrono::nanoseconds time) {
  copy.live_answer.time = time;
  copy.answered_at = Clock::now();
  for (const NamedValue& input : copy.request.inputs) copy.bytes += BytesOf(input.value.tensor());
  if (live.ok()) {
    copy.live_answer.outputs = live->outputs;
    for (const InferOutput& output : live->outputs) copy.bytes += BytesOf(output.tensor);
  } else {
    copy.live_answer.outputs = live.status();
  }
  const int copies = ++copies_;
  const int64_t bytes = bytes_ += copy.bytes;
  if (copies <= kMaxCopies && bytes <= MemoryBudget() / kShareOfBudget &&
      !IsIncidental(live.status()) && !scheduler_.HasBacklog() && CopyInputs(copy.request)) {
    return true;
  }
  --copies_;
  bytes_ -= copy.bytes;
  copy.trial->CountDropped();
  return false;
}

void Shadows::Run(std::unique_ptr<ShadowCopy> copy) {
  const absl::MutexLock lock(mutex_);
  if (stopped_) return;
  queue_.push_back(std::move(copy));
  try {
    if (!thread_.joinable()) thread_ = std::thread(&Shadows::Work, this);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the next copy tries again.
  }
}

void Shadows::Stop() {
  std::deque<std::unique_ptr<ShadowCopy>> dropped;
  std::thread thread;
  {
    const absl::MutexLock lock(mutex_);
    stopped_ = true;
    dropped.swap(queue_);
    thread.swap(thread_);
  }
  if (thread.joinable()) thread.join();
}

void Shadows::Work() {
  while (true) {
    std::unique_ptr<ShadowCopy> copy;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(this, &Shadows::HasWork));
      if (stopped_) return;
      copy = std::move(queue_.front());
      queue_.pop_front();
    }
    if (const std::optional<TimedAnswer> answer = Answer(*copy)) {
      copy->trial->Compare(copy->live_answer, *answer);
    } else {
      copy->trial->CountDropped();
    }
    --copies_;
    bytes_ -= copy->bytes;
  }
}

ModelVersionPtr Shadows::FindShadow(const ShadowCopy& copy) {
  ModelVersionPtr found =
      registry_.Find(copy.request.model_name, copy.trial->plan().version).value_or(nullptr);
  if (found == nullptr || found->slot == nullptr) return found;
  if (found->slot->resident()) return found->slot->Use();
  const ModelVersionPtr live = copy.live_model.lock();
  // Its load should take about twice the weights of the live version, at most.
  if (live == nullptr || ObtainableMemory() < 2 * live->servable->resident_bytes()) return nullptr;
  return registry_.Use(*found, {&live, 1}).value_or(nullptr);
}

std::optional<TimedAnswer> Shadows::Answer(ShadowCopy& copy) {
  while (!scheduler_.HasIdleWorker()) {
    if (stopped_ || Clock::now() > copy.answered_at + kMaxWaitForWorker) return std::nullopt;
    std::this_thread::sleep_for(kLoadCheckInterval);
  }
  const ModelVersionPtr shadow = FindShadow(copy);
  if (shadow == nullptr) return std::nullopt;
  std::atomic<bool> cancelled = false;
  InferRequest request = copy.request;
  request.control.cancelled = &cancelled;
  auto sink = std::make_unique<PromiseSink>();
  std::future<TimedAnswer> future = sink->answer();
  shadow->servable->Submit(std::move(request), std::move(sink));
  while (future.wait_for(kLoadCheckInterval) != std::future_status::ready) {
    // A task makes several requests of its graph, and those are no reason to stop.
    if (stopped_ || (scheduler_.HasBacklog() && shadow->stats->Totals().waiting == 0)) {
      cancelled = true;
    }
  }
  TimedAnswer answer = future.get();
  if (IsIncidental(answer.outputs.status())) return std::nullopt;
  return answer;
}

}  // namespace onnxd
