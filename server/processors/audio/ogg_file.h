#pragma once

#include "server/processors/audio/audio_file.h"

namespace onnxd::audio {

// Reads every page. libsndfile would skip damaged ones without a word, stop after the first of
// several streams, and let a Vorbis header of a few kilobytes allocate gigabytes.
absl::StatusOr<AudioFile> ExamineOgg(std::string_view file, const RunControl& control);

}  // namespace onnxd::audio
