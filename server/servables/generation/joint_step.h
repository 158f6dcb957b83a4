// One step of a decoder for all of a model's running sequences: a token for each stream, and chunks
// of the prompts.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "server/scheduler/scheduler.h"
#include "server/servables/generation/chunk_sizer.h"
#include "server/servables/generation/sequence.h"

namespace onnxd {

class JointStep {
 public:
  using Clock = Sequence::Clock;

  // Finds memory for the sequences, which come most urgent first, and chooses what each feeds.
  // `others_wait` says that other work needs the worker, so the step must be short.
  JointStep(SequenceContext& context, ChunkSizer& sizer, std::span<Sequence* const> sequences,
            bool others_wait);

  // Whether every sequence is paused, or waits for memory.
  bool empty() const { return parts_.empty(); }
  // Whether it is a long chunk of prompts, which should be stopped if other work arrives.
  bool is_long() const { return is_long_; }

  // Runs the step, and hands each sequence its logits or its own error. Setting `stop` leaves the
  // sequences as they were.
  void Run(StepContext& threads, const std::atomic<bool>& stop);

 private:
  struct Part {
    Sequence* sequence;
    int64_t tokens;
  };

  void FindMemory();
  absl::Status Attach(Sequence& sequence);
  bool AwaitsSharedPrefix(const Sequence& sequence) const;
  bool PreemptFor(const Sequence& sequence);
  void ChooseParts(bool others_wait);
  absl::Status Execute(std::span<const Part> parts, StepContext& threads,
                       const std::atomic<bool>& stop);

  SequenceContext& context_;
  ChunkSizer& sizer_;
  const Clock::time_point start_ = Clock::now();
  // Those whose clients are reading, in order of urgency, and the others.
  std::vector<Sequence*> running_;
  std::vector<Sequence*> paused_;
  std::vector<Part> parts_;
  int64_t prompt_tokens_ = 0;
  bool is_long_ = false;
};

// The error of a run that --max-run-seconds has stopped.
absl::Status RunTimeError(const SchedulerOptions& options);

}  // namespace onnxd
