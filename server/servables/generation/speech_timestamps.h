// Whisper writes a window as segments, each of text between two timestamps:
//   <|0.00|> Hello.<|1.50|><|1.50|> How are you?<|3.20|>
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/servables/generation/speech_model.h"

namespace onnxd {

// Rules out the tokens that may not follow `written`, which is the window's transcript so far.
void ApplyTimestampRules(const SpeechTokens& tokens, std::span<const int32_t> written,
                         std::span<float> logits);

// Times are in frames from the window's start.
struct Segment {
  int64_t start = 0;
  int64_t end = 0;
  std::span<const int32_t> tokens;
};

struct SegmentedWindow {
  std::vector<Segment> segments;
  // Where the next window starts: from 1 to the window's length.
  int64_t advance = 0;
};

// `written` obeys the rules and has no end token. If it ends in a segment that is not closed, the
// speech goes on past the window, and the next window starts with that segment.
SegmentedWindow SplitIntoSegments(const SpeechTokens& tokens, std::span<const int32_t> written,
                                  int64_t window_frames);

}  // namespace onnxd
