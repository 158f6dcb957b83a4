#include "server/servables/generation/chunk_sizer.h"

#include <algorithm>

namespace onnxd {
namespace {

constexpr double kShortStepSeconds = 0.04;
constexpr double kLongStepSeconds = 1;
// Chunks are multiples of this, so that few shapes need a plan.
constexpr int64_t kGrain = 8;
constexpr int64_t kLeastLongChunk = 128;
// Until a step has been measured.
constexpr double kAssumedFlopsPerSecond = 100e9;

int64_t RoundChunk(double tokens, int64_t least) {
  const double clamped = std::clamp<double>(tokens, least, ChunkSizer::kLongestChunk);
  return static_cast<int64_t>(clamped) / kGrain * kGrain;
}

}  // namespace

ChunkSizer::ChunkSizer(double flops_per_token)
    : seconds_per_token_(std::max(flops_per_token, 1.0) / kAssumedFlopsPerSecond) {}

int64_t ChunkSizer::ShortChunk(int64_t streams) const {
  // For a model whose every step is slow, prompts get as much time as the streams.
  const double seconds = std::max(kShortStepSeconds, 2 * stream_step_seconds_);
  return std::min(RoundChunk(seconds / seconds_per_token_ - streams, kGrain), ceiling_);
}

int64_t ChunkSizer::LongChunk() const {
  return std::min(RoundChunk(kLongStepSeconds / seconds_per_token_, kLeastLongChunk), ceiling_);
}

double ChunkSizer::EstimateSeconds(int64_t prompt_tokens) const {
  return stream_step_seconds_ + prompt_tokens * seconds_per_token_;
}

void ChunkSizer::Record(int64_t streams, int64_t prompt_tokens, double seconds) {
  if (prompt_tokens == 0) {
    // It rises slowly, since one step that another process delayed must not lengthen the chunks.
    constexpr double kRise = 1.1;
    stream_step_seconds_ =
        stream_step_seconds_ > 0 ? std::min(seconds, kRise * stream_step_seconds_) : seconds;
    ceiling_ = kLongestChunk;
    return;
  }
  // A prompt's short last chunk is mostly the reading of weights, so it tells nothing new.
  const double measured = seconds / (streams + prompt_tokens);
  if (measured > seconds_per_token_ && seconds < kShortStepSeconds) return;
  seconds_per_token_ = (seconds_per_token_ + measured) / 2;
}

}  // namespace onnxd
