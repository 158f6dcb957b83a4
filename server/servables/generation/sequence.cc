#include "server/servables/generation/sequence.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_format.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/transient_faults.h"

namespace onnxd {
namespace {

// A cache is given room for this many tokens at a time.
constexpr int64_t kGrowthTokens = 32;
// Several caches together leave 1/4 of their size free, for activations, requests and other models.
constexpr int64_t kCacheBytesPerFreeByte = 4;
// A sequence that waits for others' caches tries again when one of its own model's is freed, or
// else after this long. One that was preempted waits longer, since it would only be so again.
constexpr std::chrono::milliseconds kRetryTime{100};
constexpr std::chrono::seconds kPreemptedRetryTime{2};
constexpr std::chrono::seconds kMaxCongestedTime{60};
// While others have something to prepare, a long preparation gets at most 1/4 of the time for it.
constexpr int kYieldFactor = 4;

// Of the running sequences of all models, as the budget is the process's.
std::atomic<int64_t> process_cache_bytes = 0;

}  // namespace

Sequence::Sequence(SequenceContext& context, const JobFactory& jobs, InferRequest request,
                   std::unique_ptr<ReplySink> sink)
    : context_(context), request_(std::move(request)), sink_(std::move(sink)) {
  absl::StatusOr<std::unique_ptr<Job>> job = jobs.Start(request_);
  Fail(job.status());
  if (job.ok()) job_ = *std::move(job);
}

void Sequence::BeginPass(const RunControl& control) { Fail(TryBeginPass(control)); }

absl::Status Sequence::TryBeginPass(const RunControl& control) {
  const Clock::time_point began = Clock::now();
  if (!start_) start_ = began;
  ASSIGN_OR_RETURN(std::optional<Pass> pass, job_->NextPass(control));
  if (!pass) {
    ASSIGN_OR_RETURN(result_, job_->Finish());
    result_->usage.cached_tokens = reused_tokens_;
    result_->queue_time = *start_ - arrival_;
    result_->compute.infer = Clock::now() - *start_;
    if (cache_ != nullptr && !has_encoder()) {
      tokens_.resize(cache_->length());
      context_.prefixes.Keep(std::move(tokens_), TakeCache());
    }
    TakeCache();
    stage_ = Stage::kDone;
    return absl::OkStatus();
  }
  if (pass->prompt.empty()) {
    yields_until_ = began + kYieldFactor * (Clock::now() - began);
    return absl::OkStatus();
  }
  tokens_ = std::move(pass->prompt);
  max_length_ = pass->max_length;
  const DecoderInfo& info = context_.decoder.info();
  if (const int64_t bytes = std::ssize(tokens_) * info.cache_bytes_per_token;
      bytes > MemoryBudget()) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the cache of %d tokens needs %s, but --memory-budget allows %s",
                        tokens_.size(), HumanBytes(bytes), HumanBytes(MemoryBudget())));
  }
  if (!pass->same_source) {
    source_ = std::move(pass->source);
    TakeCache();
  }
  if (cache_ != nullptr) cache_->Truncate(0);
  reserved_length_ = 0;
  const int64_t source_tokens = info.source == DecoderInfo::Source::kTokens ? source_.size() : 0;
  context_.stats.UpdateGeneration([&](GenerationTotals& totals) {
    totals.prompt_tokens += source_tokens > 0 ? source_tokens : std::ssize(tokens_);
  });
  stage_ = cache_ == nullptr && has_encoder() ? Stage::kNeedsEncoding : Stage::kDecoding;
  return SendPiece();
}

absl::Status Sequence::Attach(std::unique_ptr<SequenceCache> prefix, const RunOptions& options) {
  cache_ = std::move(prefix);
  if (cache_ == nullptr) {
    ASSIGN_OR_RETURN(const Reservation headroom, ReserveHeadroom());
    const auto start = [&](Profile* profile) {
      RunOptions profiled = options;
      profiled.profile = profile;
      return context_.decoder.Start(source_, profiled);
    };
    ASSIGN_OR_RETURN(cache_, context_.stats.profiler().Sample(start));
  }
  if (absl::Status grown = Grow(); !grown.ok()) {
    TakeCache();
    return grown;
  }
  if (!last_token_) reused_tokens_ = cache_->length();
  stage_ = Stage::kDecoding;
  return absl::OkStatus();
}

absl::Status Sequence::Grow() {
  const int64_t needed = std::ssize(tokens_);
  if (needed <= reserved_length_) return absl::OkStatus();
  const int64_t length = std::max(needed, std::min(RoundUp(needed, kGrowthTokens), max_length_));
  ASSIGN_OR_RETURN(const Reservation headroom, ReserveHeadroom());
  RETURN_IF_ERROR(cache_->Reserve(length));
  reserved_length_ = length;
  CountCache();
  return absl::OkStatus();
}

void Sequence::Advance(std::span<float> logits) {
  CountCache();
  if (!logits.empty()) Fail(TryAdvance(logits));
}

absl::Status Sequence::TryAdvance(std::span<float> logits) {
  ASSIGN_OR_RETURN(const std::span<const int32_t> next, job_->Advance(logits));
  tokens_.insert(tokens_.end(), next.begin(), next.end());
  if (next.empty()) stage_ = Stage::kNeedsPass;
  memory_wait_ = nullptr;
  room_wait_ = {};

  const Clock::time_point now = Clock::now();
  context_.stats.UpdateGeneration([&](GenerationTotals& totals) {
    ++totals.generated_tokens;
    if (last_token_) return totals.time_between_tokens.Add(now - *last_token_);
    totals.first_token_time.Add(now - arrival_);
    totals.cached_tokens += reused_tokens_;
  });
  last_token_ = now;
  return next.empty() ? absl::OkStatus() : SendPiece();
}

absl::Status Sequence::SendPiece() {
  if (!request_.task.generation.stream) return absl::OkStatus();
  ASSIGN_OR_RETURN(std::vector<InferOutput> outputs, job_->TakePiece());
  if (!outputs.empty()) sink_->Send({.outputs = std::move(outputs)});
  return absl::OkStatus();
}

void Sequence::Preempt() {
  if (TakeCache() == nullptr) return;
  if (has_encoder()) stage_ = Stage::kNeedsEncoding;
  retry_time_ = Clock::now() + kPreemptedRetryTime;
  context_.stats.UpdateGeneration([](GenerationTotals& totals) { ++totals.preemptions; });
}

void Sequence::WaitOrFail(absl::Status status) {
  if (!absl::IsResourceExhausted(status) || !IsMemoryShortage(status.message())) {
    return Fail(std::move(status));
  }
  // A sequence never keeps a cache while it waits for another's, so there is no deadlock.
  if (OthersHoldCaches()) {
    memory_wait_ = nullptr;
    retry_time_ = Clock::now() + kRetryTime;
    return Preempt();
  }
  if (memory_wait_ == nullptr) {
    memory_wait_ = std::make_unique<MemoryWait>(context_.memory_waits);
    // A new cache may fit where the old one cannot grow.
    Preempt();
  }
  if (memory_wait_->PlanRetry(/*run_time=*/{}, context_.scheduler)) {
    retry_time_ = memory_wait_->retry_time();
  } else if (request_.task.generation.stream && room_wait_.ShouldRetry(context_.stats)) {
    memory_wait_ = nullptr;
  } else {
    Fail(At(absl::StrFormat("a sequence of %d tokens", tokens_.size()), status));
  }
}

void Sequence::RetryNow() {
  if (memory_wait_ == nullptr) retry_time_ = Clock::time_point::min();
}

bool Sequence::PauseIfCongested(Clock::time_point now) {
  if (!request_.task.generation.stream || !sink_->Congested()) {
    congested_since_.reset();
    return false;
  }
  if (!congested_since_) congested_since_ = now;
  if (now - *congested_since_ > kMaxCongestedTime) {
    Fail(absl::DeadlineExceededError(
        absl::StrFormat("the client has not read its stream for %d s", kMaxCongestedTime.count())));
  }
  return true;
}

void Sequence::Fail(absl::Status status) {
  if (status.ok()) return;
  result_ = std::move(status);
  stage_ = Stage::kDone;
  TakeCache();
}

void Sequence::Reply(std::unique_ptr<Sequence> sequence) {
  const std::unique_ptr<ReplySink> sink = std::move(sequence->sink_);
  absl::StatusOr<InferResult> result = std::move(sequence->result_);
  // The job borrows from the request, whose bytes the reply may free.
  sequence.reset();
  sink->Finish(std::move(result));
}

bool Sequence::has_encoder() const {
  return context_.decoder.info().source != DecoderInfo::Source::kNone;
}

bool Sequence::OthersHoldCaches() const { return process_cache_bytes > counted_bytes_; }

absl::StatusOr<Reservation> Sequence::ReserveHeadroom() const {
  if (!OthersHoldCaches()) return Reservation();
  return Reservation::Make(process_cache_bytes / kCacheBytesPerFreeByte);
}

void Sequence::CountCache() {
  const int64_t change = (cache_ != nullptr ? cache_->bytes() : 0) - counted_bytes_;
  if (change == 0) return;
  counted_bytes_ += change;
  process_cache_bytes += change;
  context_.stats.UpdateGeneration([&](GenerationTotals& totals) { totals.cache_bytes += change; });
}

std::unique_ptr<SequenceCache> Sequence::TakeCache() {
  std::unique_ptr<SequenceCache> cache = std::move(cache_);
  reserved_length_ = 0;
  CountCache();
  return cache;
}

}  // namespace onnxd
