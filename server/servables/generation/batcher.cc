#include "server/servables/generation/batcher.h"

#include <algorithm>
#include <chrono>
#include <optional>

#include "engine/base/evictor.h"
#include "server/servables/generation/joint_step.h"

namespace onnxd {
namespace {

using Stage = Sequence::Stage;

// A worker goes from step to step for this long, unless another model waits. Going through the
// scheduler would wake a second worker for every token.
constexpr std::chrono::milliseconds kMaxTurnTime{50};
// How often sequences that are paused, or wait for memory, are looked at.
constexpr std::chrono::milliseconds kPollTime{5};
// On one worker, preparing may take this long between two steps of the streams.
constexpr std::chrono::milliseconds kPreparingTime{5};
// Once other work has had to wait for a worker, steps stay short for this long.
constexpr std::chrono::seconds kShortStepsTime{2};

int64_t InputBytes(const Sequence& sequence) {
  int64_t bytes = 0;
  for (const NamedValue& input : sequence.request().inputs) {
    if (input.value.tensor()) bytes += BytesOf(input.value.tensor());
  }
  return bytes;
}

bool IsAbandoned(const Sequence* sequence) { return sequence->request().control.Interrupted(); }

}  // namespace

Batcher::Batcher(Generator generator, const ServingConfig& config, Scheduler& scheduler,
                 std::shared_ptr<ModelStats> stats)
    : generator_(std::move(generator)),
      scheduler_(scheduler),
      stats_(std::move(stats)),
      policy_(config, scheduler.options()),
      max_sequences_(generator_.jobs->info().limits.max_sequences),
      prefixes_(max_sequences_, generator_.decoder->info().weight_bytes, *stats_),
      context_{*generator_.decoder, prefixes_, *stats_, scheduler},
      sizer_(generator_.decoder->info().flops_per_token) {
  // The metrics of a generator exist before its first request.
  stats_->UpdateGeneration([](GenerationTotals&) {});
}

void Batcher::Submit(InferRequest request, std::unique_ptr<ReplySink> sink) {
  const uint64_t level = policy_.LevelOf(request.priority);
  auto sequence =
      std::make_unique<Sequence>(context_, *generator_.jobs, std::move(request), std::move(sink));
  if (sequence->stage() == Stage::kDone) return Sequence::Reply(std::move(sequence));
  Finished refused;
  {
    const absl::MutexLock lock(mutex_);
    waiting_bytes_ += InputBytes(*sequence);
    stats_->AddWaiting(1);
    waiting_.emplace(Rank(level, ++arrivals_), std::move(sequence));
    Admit();
    if (absl::Status limits = CheckQueueLimits(); !limits.ok()) {
      refused.emplace_back(std::move(Dequeue(std::prev(waiting_.end())).mapped()), limits);
    }
  }
  ScheduleStep();
  Reply(refused);
}

void Batcher::Reply(Finished& finished) {
  for (auto& [sequence, error] : finished) {
    sequence->Fail(error);
    Sequence::Reply(std::move(sequence));
  }
}

absl::Status Batcher::CheckQueueLimits() const {
  if (std::ssize(waiting_) > policy_.settings.max_queue_size) return policy_.QueueFullError();
  // As for a graph, the queue may hold as much memory as is still free. Caches fill what is free,
  // so a queue of short prompts is always allowed.
  constexpr int64_t kSmallShareOfBudget = 16;
  const int64_t budget = MemoryBudget();
  if (waiting_.size() > 1 &&
      waiting_bytes_ > std::max(ObtainableMemory(), budget / kSmallShareOfBudget)) {
    return QueueMemoryError(waiting_bytes_);
  }
  return absl::OkStatus();
}

Batcher::Sequences::node_type Batcher::Dequeue(Sequences::iterator position) {
  waiting_bytes_ -= InputBytes(*position->second);
  stats_->AddWaiting(-1);
  return waiting_.extract(position);
}

void Batcher::Admit() {
  while (!waiting_.empty() && std::ssize(running_) < max_sequences_) {
    running_.insert(Dequeue(waiting_.begin()));
    stats_->UpdateGeneration([](GenerationTotals& totals) { ++totals.running_sequences; });
  }
}

void Batcher::Settle(Finished& finished) {
  for (auto next = running_.begin(); next != running_.end();) {
    const auto position = next++;
    Sequence& sequence = *position->second;
    if (IsTaken(&sequence)) continue;
    absl::Status status = stopped_;
    status.Update(sequence.request().control.Check());
    if (status.ok() && sequence.stage() != Stage::kDone) continue;
    finished.emplace_back(std::move(running_.extract(position).mapped()), std::move(status));
    stats_->UpdateGeneration([](GenerationTotals& totals) { --totals.running_sequences; });
    freed_memory_ = true;
  }
  Admit();
}

bool Batcher::IsTaken(const Sequence* sequence) const {
  return std::ranges::count(preparing_.sequences, sequence) > 0 ||
         std::ranges::count(decoding_.sequences, sequence) > 0;
}

Sequence* Batcher::NextToPrepare(Clock::time_point now) const {
  if (!preparing_.sequences.empty()) return nullptr;
  // Nobody gets a cache before an earlier sequence that waits for one.
  bool may_encode = true;
  Sequence* yielding = nullptr;
  for (const auto& [rank, sequence] : running_) {
    if (IsTaken(sequence.get())) continue;
    if (sequence->stage() == Stage::kNeedsPass) {
      if (sequence->yields_until() <= now) return sequence.get();
      if (yielding == nullptr) yielding = sequence.get();
    }
    if (sequence->stage() != Stage::kNeedsEncoding) continue;
    may_encode = may_encode && sequence->retry_time() <= now;
    if (may_encode) return sequence.get();
  }
  return yielding;
}

std::vector<Sequence*> Batcher::NextToDecode(Clock::time_point now) const {
  std::vector<Sequence*> sequences;
  if (!decoding_.sequences.empty() || now < next_decoding_) return sequences;
  for (const auto& [rank, sequence] : running_) {
    if (!IsTaken(sequence.get()) && sequence->stage() == Stage::kDecoding) {
      sequences.push_back(sequence.get());
    }
  }
  return sequences;
}

Batcher::Work* Batcher::TakeWork() {
  const absl::MutexLock lock(mutex_);
  if (decoding_.sequences.empty() && std::exchange(freed_memory_, false)) {
    for (const auto& [rank, sequence] : running_) {
      if (!IsTaken(sequence.get())) sequence->RetryNow();
    }
  }
  const Clock::time_point now = Clock::now();
  Sequence* const to_prepare = NextToPrepare(now);
  std::vector<Sequence*> to_decode = NextToDecode(now);
  if (to_prepare != nullptr && (to_decode.empty() || now < prepare_until_)) {
    prepare_until_ = std::min(prepare_until_, now + kPreparingTime);
    preparing_.sequences = {to_prepare};
    preparing_.stop = false;
    return &preparing_;
  }
  if (to_decode.empty()) return nullptr;
  decoding_.sequences = std::move(to_decode);
  decoding_.stop = false;
  return &decoding_;
}

void Batcher::Step(StepContext& context) {
  const Clock::time_point end = Clock::now() + kMaxTurnTime;
  while (Work* const work = TakeWork()) {
    // Another worker can do the other kind of work meanwhile.
    ScheduleStep();
    if (work == &preparing_) {
      Prepare(*work->sequences.front(), context);
    } else {
      Decode(work->sequences, context);
    }
    Finished finished;
    {
      const absl::MutexLock lock(mutex_);
      work->sequences.clear();
      if (work == &preparing_) next_decoding_ = {};
      Settle(finished);
    }
    Reply(finished);
    if (Clock::now() > end || scheduler_.HasWaitingStep()) break;
  }
  ScheduleStep();
}

void Batcher::Prepare(Sequence& sequence, StepContext& context) {
  const RunControl control{DeadlineAfter(Clock::now(), scheduler_.options().max_run_time),
                           &preparing_.stop};
  if (sequence.stage() == Stage::kNeedsPass) {
    constexpr double kOneThreadSeconds = 1e-6;
    context.RunWithThreads(kOneThreadSeconds, /*waiting=*/0,
                           [&](int /*threads*/) { sequence.BeginPass(control); });
  } else {
    absl::Status status;
    context.RunWithThreads(/*cost_seconds=*/0, /*waiting=*/0, [&](int threads) {
      status = sequence.Attach(nullptr, {.control = control, .threads = threads});
    });
    if (!status.ok()) sequence.WaitOrFail(status);
  }
  if (absl::IsDeadlineExceeded(sequence.status())) {
    sequence.Fail(RunTimeError(scheduler_.options()));
  }
}

void Batcher::Decode(const std::vector<Sequence*>& sequences, StepContext& context) {
  absl::ReleasableMutexLock before(mutex_);
  const bool others_wait = Clock::now() < short_steps_until_;
  before.Release();
  JointStep step(context_, sizer_, sequences, others_wait);
  in_long_step_ = step.is_long();
  if (!step.empty()) step.Run(context, decoding_.stop);
  in_long_step_ = false;

  const absl::MutexLock lock(mutex_);
  prepare_until_ = Clock::time_point::max();
  if (step.empty()) next_decoding_ = Clock::now() + kPollTime;
}

void Batcher::ScheduleStep() {
  Clock::time_point when = Clock::now();
  {
    const absl::MutexLock lock(mutex_);
    if (running_.empty()) return;
    if (NextToPrepare(when) == nullptr && NextToDecode(when).empty()) {
      // Work in progress asks for the next step when it ends.
      if (!preparing_.sequences.empty() || !decoding_.sequences.empty()) return;
      when += kPollTime;
    }
  }
  scheduler_.Schedule(shared_from_this(), when, /*cost_seconds=*/0);
}

void Batcher::Expire(Clock::time_point now, const absl::Status& reason) {
  const bool others_wait = scheduler_.HasWaitingStep();
  Finished finished;
  {
    const absl::MutexLock lock(mutex_);
    stopped_.Update(reason);
    for (auto next = waiting_.begin(); next != waiting_.end();) {
      const auto position = next++;
      const Sequence& sequence = *position->second;
      absl::Status status = stopped_;
      status.Update(sequence.request().control.Check());
      if (now >= policy_.ExpiryOf(sequence.arrival(), sequence.request().timeout)) {
        status.Update(absl::UnavailableError("Request timeout expired"));
      }
      if (!status.ok()) finished.emplace_back(std::move(Dequeue(position).mapped()), status);
    }
    for (Work* work : {&preparing_, &decoding_}) {
      if (!stopped_.ok() || std::ranges::all_of(work->sequences, IsAbandoned)) work->stop = true;
    }
    // The chunk is lost, but that happens only once while others keep coming.
    if (others_wait && in_long_step_) decoding_.stop = true;
    if (others_wait && (in_long_step_ || now < short_steps_until_)) {
      short_steps_until_ = now + kShortStepsTime;
    }
    Settle(finished);
  }
  if (reason.ok() && !finished.empty()) ScheduleStep();
  Reply(finished);
}

}  // namespace onnxd
