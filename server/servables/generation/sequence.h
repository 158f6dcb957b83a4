// A request to a generator, from its admission to its reply: its job, its tokens and their cache.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/decoder.h"
#include "server/metrics/model_stats.h"
#include "server/servables/generation/job.h"
#include "server/servables/generation/prefix_cache.h"
#include "server/servables/graph/memory_wait.h"
#include "server/servables/room_wait.h"

namespace onnxd {

// What the sequences of one model share. It must outlive them.
struct SequenceContext {
  const Decoder& decoder;
  PrefixCache& prefixes;
  ModelStats& stats;
  const Scheduler& scheduler;
  // For MemoryWait.
  std::atomic<int> memory_waits = 0;
};

// For one thread at a time, apart from request() and arrival(). A failure ends the sequence, and
// frees its cache at once.
class Sequence {
 public:
  using Clock = RunControl::Clock;

  enum class Stage : uint8_t {
    kNeedsPass,
    // The model has an encoder, which must run to make the cache.
    kNeedsEncoding,
    kDecoding,
    kDone,
  };

  Sequence(SequenceContext& context, const JobFactory& jobs, InferRequest request,
           std::unique_ptr<ReplySink> sink);
  ~Sequence() { TakeCache(); }

  const InferRequest& request() const { return request_; }
  Clock::time_point arrival() const { return arrival_; }
  Stage stage() const { return stage_; }
  const absl::Status& status() const { return result_.status(); }

  // Asks the job for its next pass, or for its result.
  void BeginPass(const RunControl& control);
  // After a share of a long preparation, others' go first until then.
  Clock::time_point yields_until() const { return yields_until_; }
  // Gives the sequence a cache with room for its tokens: `prefix` if that is not null, or else a
  // new one, for which the encoder runs. After an error it has none.
  absl::Status Attach(std::unique_ptr<SequenceCache> prefix, const RunOptions& options);
  // Makes room in the cache for the tokens that have been added since.
  absl::Status Grow();
  // Call this after each step that the sequence was in. `logits` are empty if tokens are left.
  void Advance(std::span<float> logits);

  // Null until Attach, and after Preempt.
  SequenceCache* cache() const { return cache_.get(); }
  // The pass's prompt, and what has been generated since.
  std::span<const int32_t> tokens() const { return tokens_; }
  std::span<const int32_t> cached_tokens() const {
    return tokens().first(cache_ != nullptr ? cache_->length() : 0);
  }
  std::span<const int32_t> pending_tokens() const {
    return tokens().subspan(cached_tokens().size());
  }

  // Frees the cache, to be computed again later.
  void Preempt();
  // For an error from Attach, Grow or a step. If more memory may cure it, the sequence waits for
  // that. Otherwise it fails.
  void WaitOrFail(absl::Status status);
  // When a sequence that lacked memory may try again.
  Clock::time_point retry_time() const { return retry_time_; }
  // Cuts that wait short, since another sequence has freed its cache.
  void RetryNow();

  // Whether it must pause because its client is not reading. Fails it if that lasts too long.
  bool PauseIfCongested(Clock::time_point now);

  // Does nothing for an OK status.
  void Fail(absl::Status status);
  // Answers a sequence that is done. Call it with no lock held.
  static void Reply(std::unique_ptr<Sequence> sequence);

 private:
  absl::Status TryBeginPass(const RunControl& control);
  absl::Status TryAdvance(std::span<float> logits);
  absl::Status SendPiece();
  bool has_encoder() const;
  // Whether another sequence, of any model, has a cache that it will free in time.
  bool OthersHoldCaches() const;
  absl::StatusOr<Reservation> ReserveHeadroom() const;
  void CountCache();
  std::unique_ptr<SequenceCache> TakeCache();

  SequenceContext& context_;
  const InferRequest request_;
  std::unique_ptr<ReplySink> sink_;
  std::unique_ptr<Job> job_;
  Stage stage_ = Stage::kNeedsPass;
  absl::StatusOr<InferResult> result_ = InferResult();

  // Of the current pass.
  Tensor source_;
  std::vector<int32_t> tokens_;
  int64_t max_length_ = 0;
  std::unique_ptr<SequenceCache> cache_;
  int64_t reserved_length_ = 0;
  int64_t counted_bytes_ = 0;
  int64_t reused_tokens_ = 0;

  const Clock::time_point arrival_ = Clock::now();
  std::optional<Clock::time_point> start_;
  std::optional<Clock::time_point> last_token_;
  std::optional<Clock::time_point> congested_since_;
  Clock::time_point yields_until_ = Clock::time_point::min();
  Clock::time_point retry_time_ = Clock::time_point::min();
  // Set while it lacks memory although no other sequence holds any.
  std::unique_ptr<MemoryWait> memory_wait_;
  RoomWait room_wait_;
};

}  // namespace onnxd
