#include "server/servables/generation/joint_step.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_format.h"
#include "engine/base/status.h"
#include "server/servables/graph/request_queue.h"

namespace onnxd {
namespace {

// Copying prefixes for new sequences may delay a step by about this much.
constexpr std::chrono::milliseconds kMaxAttachTime{10};
// A prompt waits for an earlier one that is about to compute this many of its tokens.
constexpr int64_t kTokensWorthWaitingFor = 32;

int64_t Pending(const Sequence* sequence) { return std::ssize(sequence->pending_tokens()); }

bool HasCache(const Sequence* sequence) { return sequence->cache() != nullptr; }

// The last token is always computed, since its logits are needed.
std::span<const int32_t> ReusableTokens(const Sequence& sequence) {
  return sequence.tokens().first(sequence.tokens().size() - 1);
}

}  // namespace

JointStep::JointStep(SequenceContext& context, ChunkSizer& sizer,
                     std::span<Sequence* const> sequences, bool others_wait)
    : context_(context), sizer_(sizer) {
  for (Sequence* sequence : sequences) {
    sequence->Fail(sequence->request().control.Check());
    if (sequence->stage() != Sequence::Stage::kDecoding) continue;
    (sequence->PauseIfCongested(start_) ? paused_ : running_).push_back(sequence);
  }
  FindMemory();
  ChooseParts(others_wait);
}

void JointStep::FindMemory() {
  // Nobody gets a new cache before an earlier sequence that waits for one, or that might starve.
  bool may_attach = true;
  for (Sequence* sequence : running_) {
    if (sequence->stage() != Sequence::Stage::kDecoding) continue;
    if (sequence->retry_time() > start_) {
      may_attach = false;
      continue;
    }
    if (!HasCache(sequence) && (!may_attach || AwaitsSharedPrefix(*sequence))) continue;
    const bool attaches = !HasCache(sequence);
    absl::Status status;
    do {
      status = attaches ? Attach(*sequence) : sequence->Grow();
    } while (absl::IsResourceExhausted(status) && PreemptFor(*sequence));
    if (!status.ok()) sequence->WaitOrFail(status);
    if (!status.ok() || (attaches && Clock::now() - start_ > kMaxAttachTime)) may_attach = false;
  }
}

absl::Status JointStep::Attach(Sequence& sequence) {
  const std::span<const int32_t> tokens = ReusableTokens(sequence);
  const Sequence* best = nullptr;
  int64_t length = kLeastReusedTokens;
  for (const auto* others : {&running_, &paused_}) {
    for (const Sequence* other : *others) {
      const int64_t common = CommonPrefixLength(other->cached_tokens(), tokens);
      if (common < length) continue;
      length = common;
      best = other;
    }
  }
  std::unique_ptr<SequenceCache> prefix = context_.prefixes.Reuse(tokens, length);
  if (prefix == nullptr && best != nullptr) {
    ASSIGN_OR_RETURN(prefix, best->cache()->Fork(length));
  }
  return sequence.Attach(std::move(prefix), {.threads = 1});
}

bool JointStep::AwaitsSharedPrefix(const Sequence& sequence) const {
  return std::ranges::any_of(running_, [&](const Sequence* other) {
    if (!HasCache(other) || Pending(other) < kTokensWorthWaitingFor) return false;
    return CommonPrefixLength(other->tokens(), ReusableTokens(sequence)) >=
           other->cache()->length() + kTokensWorthWaitingFor;
  });
}

// Frees the cache of a paused sequence, or else of the last one that is behind `sequence`.
bool JointStep::PreemptFor(const Sequence& sequence) {
  const std::span<Sequence*> behind(std::ranges::find(running_, &sequence) + 1, running_.end());
  for (const std::span<Sequence*> victims : {std::span(paused_), behind}) {
    const auto victim = std::find_if(victims.rbegin(), victims.rend(), HasCache);
    if (victim == victims.rend()) continue;
    (*victim)->Preempt();
    return true;
  }
  return false;
}

void JointStep::ChooseParts(bool others_wait) {
  std::vector<Sequence*> prompts;
  for (Sequence* sequence : running_) {
    if (!HasCache(sequence) || sequence->retry_time() > start_) continue;
    if (Pending(sequence) > 1) {
      prompts.push_back(sequence);
    } else {
      parts_.push_back({sequence, 1});
    }
  }
  if (prompts.empty()) return;
  const int64_t short_chunk = sizer_.ShortChunk(std::ssize(parts_));
  int64_t left = parts_.empty() && !others_wait ? sizer_.LongChunk() : short_chunk;

  // Short prompts go first, but half of the chunk is kept for the most urgent one.
  const Sequence* const most_urgent = prompts.front();
  int64_t kept = std::min(Pending(most_urgent), CeilDiv(left, 2));
  std::ranges::stable_sort(prompts, {}, Pending);
  for (Sequence* sequence : prompts) {
    if (sequence == most_urgent) kept = 0;
    const int64_t tokens = std::min(Pending(sequence), left - kept);
    if (tokens <= 0) continue;
    parts_.push_back({sequence, tokens});
    left -= tokens;
    prompt_tokens_ += tokens;
  }
  is_long_ = prompt_tokens_ > short_chunk;
}

void JointStep::Run(StepContext& threads, const std::atomic<bool>& stop) {
  const absl::Status status = Execute(parts_, threads, stop);
  if (status.ok() || stop) return;
  const bool too_large = absl::IsResourceExhausted(status) || absl::IsDeadlineExceeded(status);
  if (too_large && prompt_tokens_ > 1) return sizer_.Shrink(prompt_tokens_);
  if (absl::IsResourceExhausted(status) && PreemptFor(*parts_.front().sequence)) return;
  // Each sequence runs alone, to find the one at fault.
  for (const Part& part : parts_) {
    const absl::Status own = parts_.size() > 1 ? Execute({&part, 1}, threads, stop) : status;
    if (stop) return;
    if (own.ok()) continue;
    part.sequence->WaitOrFail(
        absl::IsDeadlineExceeded(own) ? RunTimeError(context_.scheduler.options()) : own);
  }
}

absl::Status JointStep::Execute(std::span<const Part> parts, StepContext& threads,
                                const std::atomic<bool>& stop) {
  const auto wants_logits = [](const Part& part) { return part.tokens == Pending(part.sequence); };
  const int64_t width = context_.decoder.info().vocabulary_size;
  ASSIGN_OR_RETURN(
      const Buffer logits,
      Buffer::Allocate(std::ranges::count_if(parts, wants_logits) * width * sizeof(float)));
  float* row = logits.data<float>();
  std::vector<SequenceStep> steps;
  int64_t prompt_tokens = 0;
  int64_t streams = 0;
  for (const Part& part : parts) {
    steps.push_back({.cache = part.sequence->cache(),
                     .tokens = part.sequence->pending_tokens().first(part.tokens),
                     .logits = std::span(row, wants_logits(part) ? width : 0)});
    row += steps.back().logits.size();
    (Pending(part.sequence) > 1 ? prompt_tokens : streams) += part.tokens;
  }

  const Clock::time_point start = Clock::now();
  const RunControl control{DeadlineAfter(start, context_.scheduler.options().max_run_time), &stop};
  absl::Status status;
  threads.RunWithThreads(sizer_.EstimateSeconds(prompt_tokens), /*waiting=*/0, [&](int granted) {
    status = context_.stats.profiler().Sample([&](Profile* profile) {
      return context_.decoder.Step(steps,
                                   {.control = control, .profile = profile, .threads = granted});
    });
  });
  RETURN_IF_ERROR(status);
  const Clock::duration elapsed = Clock::now() - start;
  sizer_.Record(streams, prompt_tokens, std::chrono::duration<double>(elapsed).count());
  context_.stats.RecordRun(std::ssize(parts), {.infer = elapsed});
  for (size_t i = 0; i < parts.size(); ++i) parts[i].sequence->Advance(steps[i].logits);
  return absl::OkStatus();
}

absl::Status RunTimeError(const SchedulerOptions& options) {
  return absl::DeadlineExceededError(
      absl::StrFormat("a step was stopped at the limit of %g s (--max-run-seconds)",
                      std::chrono::duration<double>(options.max_run_time).count()));
}

}  // namespace onnxd
