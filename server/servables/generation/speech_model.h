// All that a speech job needs of its model, but for the decoder.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/processors/audio/mel_spectrogram.h"
#include "server/processors/text/tokenizer.h"
#include "server/servables/generation/generator_folder.h"

namespace onnxd {

// Whisper's vocabulary has the text first, then `end` and the other special tokens, and after
// `no_timestamps` only timestamps. Each id here is below the number of logits.
struct SpeechTokens {
  int32_t first_timestamp() const { return no_timestamps + 1; }
  bool IsTimestamp(int32_t id) const { return id > no_timestamps; }

  int32_t start = 0;
  int32_t end = 0;
  int32_t no_timestamps = 0;
  // What a request's prompt follows.
  std::optional<int32_t> start_of_previous;
  // By their codes. Empty for a model that knows only English, which has no task token either.
  std::map<std::string, int32_t> languages;
  int32_t transcribe = 0;

  std::vector<int32_t> suppressed;
  std::vector<int32_t> suppressed_at_first;
  // The latest of the timestamps that a window may start with, counted from the first.
  int64_t max_initial_timestamp = INT32_MAX;
};

struct SpeechModel {
  std::unique_ptr<Tokenizer> tokenizer;
  MelSpectrogram mel;
  SpeechTokens tokens;
  // The code for requests that give none. If it is empty, the language is detected.
  std::string default_language;
  // Of the decoder's prompt and one window's transcript together.
  int64_t max_tokens = 0;
};

// Complete only if the folder's files are ok() afterwards.
SpeechModel ReadSpeechModel(const GeneratorFolder& folder);

}  // namespace onnxd
