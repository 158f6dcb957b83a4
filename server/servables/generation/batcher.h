// Continuous batching: the requests to one generator join and leave between its steps.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/scheduler/scheduler.h"
#include "server/servables/generation/chunk_sizer.h"
#include "server/servables/generation/generator.h"
#include "server/servables/generation/prefix_cache.h"
#include "server/servables/generation/sequence.h"
#include "server/servables/graph/request_queue.h"

namespace onnxd {

// It has two kinds of work, which can go on at once on two workers. Preparing takes one sequence,
// and tokenizes its prompt, decodes its audio or runs the encoder. Decoding takes all the sequences
// that have been prepared, for a JointStep. Thread-safe.
class Batcher final : public Runnable, public std::enable_shared_from_this<Batcher> {
 public:
  // `config` gives the queue's settings. The scheduler must outlive the requests.
  Batcher(Generator generator, const ServingConfig& config, Scheduler& scheduler,
          std::shared_ptr<ModelStats> stats);

  void Submit(InferRequest request, std::unique_ptr<ReplySink> sink);

  void Step(StepContext& context) override;
  void Expire(Clock::time_point now, const absl::Status& reason) override;

 private:
  // One kind of work. While a worker does it, only that worker may touch its sequences.
  struct Work {
    std::vector<Sequence*> sequences;
    std::atomic<bool> stop = false;
  };
  // The priority, and then the order of arrival.
  using Rank = std::pair<uint64_t, uint64_t>;
  using Sequences = std::map<Rank, std::unique_ptr<Sequence>>;
  // Sequences to answer once no lock is held, each with an error that overrides its own result.
  using Finished = std::vector<std::pair<std::unique_ptr<Sequence>, absl::Status>>;

  static void Reply(Finished& finished);

  absl::Status CheckQueueLimits() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Sequences::node_type Dequeue(Sequences::iterator position) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Admit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Moves the sequences that are done or abandoned to `finished`, and fills their places.
  void Settle(Finished& finished) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  bool IsTaken(const Sequence* sequence) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What each kind of work could take now.
  Sequence* NextToPrepare(Clock::time_point now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<Sequence*> NextToDecode(Clock::time_point now) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Null if there is nothing to do.
  Work* TakeWork() ABSL_LOCKS_EXCLUDED(mutex_);
  void Prepare(Sequence& sequence, StepContext& context) ABSL_LOCKS_EXCLUDED(mutex_);
  void Decode(const std::vector<Sequence*>& sequences, StepContext& context)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void ScheduleStep() ABSL_LOCKS_EXCLUDED(mutex_);

  const Generator generator_;
  Scheduler& scheduler_;
  const std::shared_ptr<ModelStats> stats_;
  const QueuePolicy policy_;
  const int64_t max_sequences_;
  PrefixCache prefixes_;
  SequenceContext context_;
  // Only for the worker that decodes.
  ChunkSizer sizer_;
  std::atomic<bool> in_long_step_ = false;

  mutable absl::Mutex mutex_;
  Sequences waiting_ ABSL_GUARDED_BY(mutex_);
  int64_t waiting_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  Sequences running_ ABSL_GUARDED_BY(mutex_);
  uint64_t arrivals_ ABSL_GUARDED_BY(mutex_) = 0;
  // Their lists of sequences are written under the mutex.
  Work preparing_;
  Work decoding_;
  // Until then, preparing goes before decoding.
  Clock::time_point prepare_until_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::max();
  // After a step in which nothing could run, the time of the next.
  Clock::time_point next_decoding_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point short_steps_until_ ABSL_GUARDED_BY(mutex_);
  // Whether a sequence has left since those that wait for memory were last told.
  bool freed_memory_ ABSL_GUARDED_BY(mutex_) = false;
  // Not OK once the scheduler has been aborted.
  absl::Status stopped_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
