// Decodes WAV, FLAC, Ogg (Vorbis or Opus) and MP3 as a stream of mono samples at a chosen rate.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"

namespace onnxd {

inline constexpr int64_t kMinSampleRate = 1000;
inline constexpr int64_t kMaxSampleRate = 384'000;

// Its memory counts against the budget, and does not depend on the audio's length.
class AudioReader {
 public:
  // `file` must outlive the result. Audio that is longer than `max_seconds` is an error once that
  // much has been read, whatever its header says.
  static absl::StatusOr<std::unique_ptr<AudioReader>> Open(std::string_view file,
                                                           int64_t sample_rate, int64_t max_seconds,
                                                           const RunControl& control);

  virtual ~AudioReader() = default;

  // Fills `samples`, in part only at the audio's end, and returns how many it wrote.
  virtual absl::StatusOr<int64_t> Read(std::span<float> samples, const RunControl& control) = 0;
  virtual absl::Status Rewind() = 0;
};

}  // namespace onnxd
