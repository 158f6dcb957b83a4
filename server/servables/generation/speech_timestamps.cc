#include "server/servables/generation/speech_timestamps.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

namespace onnxd {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();
// The encoder's second convolution has a stride of 2.
constexpr int64_t kFramesPerTimestamp = 2;

void RuleOut(std::span<float> logits) { std::ranges::fill(logits, kNever); }

// Whether all the timestamps together are likelier than any one other token.
bool PrefersTimestamp(std::span<const float> others, std::span<const float> timestamps) {
  const float peak = std::ranges::max(timestamps);
  if (peak == kNever) return false;
  float sum = 0;
  for (const float logit : timestamps) sum += std::exp(logit - peak);
  const float together = peak + std::log(sum);
  return std::ranges::count_if(others, [together](float logit) { return logit >= together; }) == 0;
}

}  // namespace

void ApplyTimestampRules(const SpeechTokens& tokens, std::span<const int32_t> written,
                         std::span<float> logits) {
  const auto is_timestamp = [&](int32_t id) { return tokens.IsTimestamp(id); };
  const std::span<float> others = logits.first(tokens.first_timestamp());
  const std::span<float> timestamps = logits.subspan(others.size());
  logits[tokens.no_timestamps] = kNever;
  if (written.empty()) {
    RuleOut(others);
    const int64_t allowed = std::min(tokens.max_initial_timestamp + 1, std::ssize(timestamps));
    return RuleOut(timestamps.subspan(allowed));
  }
  const bool after_timestamp = is_timestamp(written.back());
  const bool closed = after_timestamp && written.size() > 1 && !is_timestamp(written.rbegin()[1]);
  if (after_timestamp && !closed) return RuleOut(timestamps);
  if (closed) RuleOut(logits.first(tokens.end));
  // A segment may start where the last one ended, but must end later than it started.
  const int32_t last = *std::ranges::find_if(written | std::views::reverse, is_timestamp);
  RuleOut(timestamps.first(last - tokens.first_timestamp() + (closed ? 0 : 1)));
  if (PrefersTimestamp(others, timestamps)) RuleOut(others);
}

SegmentedWindow SplitIntoSegments(const SpeechTokens& tokens, std::span<const int32_t> written,
                                  int64_t window_frames) {
  const auto time = [&](int32_t id) {
    return std::min((id - tokens.first_timestamp()) * kFramesPerTimestamp, window_frames);
  };
  SegmentedWindow window{.advance = window_frames};
  std::span<const int32_t> rest = written;
  for (size_t i = 1; i < written.size(); ++i) {
    if (!tokens.IsTimestamp(written[i - 1]) || !tokens.IsTimestamp(written[i])) continue;
    const std::span<const int32_t> segment(rest.begin(), written.subspan(i).begin());
    window.segments.push_back({time(segment.front()), time(segment.back()), segment});
    rest = written.subspan(i);
  }
  const bool is_closed = rest.size() > 1 && tokens.IsTimestamp(rest.back());
  if (window.segments.empty()) {
    window.segments.push_back({0, is_closed ? time(rest.back()) : window_frames, rest});
  } else if (is_closed) {
    window.segments.push_back({time(rest.front()), time(rest.back()), rest});
  } else {
    window.advance = window.segments.back().end;
  }
  return window;
}

}  // namespace onnxd
