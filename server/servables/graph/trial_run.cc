#include "server/servables/graph/trial_run.h"

#include <atomic>
#include <future>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/scheduler/scheduler.h"

namespace onnxd {
namespace {

using Outputs = absl::StatusOr<std::vector<NamedValue>>;

// The objects that a Trial refers to are gone once its result is set, though the scheduler may
// still call it.
class Trial final : public Runnable {
 public:
  Trial(const Model& model, std::span<const NamedValue> inputs, const RunControl& control)
      : model_(model), inputs_(inputs), control_(control) {}

  std::future<Outputs> result() { return result_.get_future(); }

  void Step(StepContext& context) override {
    {
      const absl::MutexLock lock(mutex_);
      if (state_ != State::kWaiting) return;
      state_ = State::kRunning;
    }
    Outputs outputs;
    context.RunWithThreads(/*cost_seconds=*/0, /*waiting=*/0, [&](int threads) {
      outputs = model_.Run(inputs_, {.control = {control_.deadline, &stop_}, .threads = threads});
    });
    const absl::MutexLock lock(mutex_);
    state_ = State::kDone;
    if (!outputs.ok() && !stop_reason_.ok()) outputs = stop_reason_;
    result_.set_value(std::move(outputs));
  }

  void Expire(Clock::time_point /*now*/, const absl::Status& reason) override {
    const absl::MutexLock lock(mutex_);
    if (state_ == State::kDone) return;
    stop_reason_.Update(reason);
    stop_reason_.Update(control_.Check());
    if (stop_reason_.ok()) return;
    stop_ = true;
    if (state_ == State::kRunning) return;
    state_ = State::kDone;
    result_.set_value(stop_reason_);
  }

 private:
  enum class State : uint8_t { kWaiting, kRunning, kDone };

  const Model& model_;
  const std::span<const NamedValue> inputs_;
  const RunControl control_;
  std::promise<Outputs> result_;
  std::atomic<bool> stop_ = false;

  absl::Mutex mutex_;
  State state_ ABSL_GUARDED_BY(mutex_) = State::kWaiting;
  absl::Status stop_reason_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

Outputs RunTrial(const Model& model, std::span<const NamedValue> inputs, const RunControl& control,
                 Scheduler* scheduler) {
  if (scheduler == nullptr) return model.Run(inputs, {.control = control});
  const auto trial = std::make_shared<Trial>(model, inputs, control);
  std::future<Outputs> result = trial->result();
  scheduler->Schedule(trial, Runnable::Clock::time_point::min(), /*cost_seconds=*/0);
  return result.get();
}

}  // namespace onnxd
