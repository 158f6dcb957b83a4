// Tells an audio file's format, checks its container, and finds the part that a codec must see.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"

namespace onnxd::audio {

inline constexpr std::string_view kMp3 = "MP3";

// The codec reads `header` and then `body`, which is part of the original file. Tags and pictures
// are left out where the format allows, so that the codec neither parses nor stores them.
struct AudioFile {
  // "WAV", "FLAC", "Ogg" or kMp3.
  std::string_view format;
  std::string header;
  std::string_view body;
  // The most that the codec allocates because of what this file holds, beside its usual buffers.
  int64_t codec_bytes = 0;
};

absl::StatusOr<AudioFile> ExamineFile(std::string_view file, const RunControl& control);

absl::Status CutShort(std::string_view format);
absl::Status Damaged(std::string_view format, std::string_view reason);

}  // namespace onnxd::audio
