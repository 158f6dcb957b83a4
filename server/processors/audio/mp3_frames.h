// Tells MP3 frames from what may surround them: padding, tags, or the rest of a cut frame.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace onnxd::audio {

// Where the first run of `count` frames starts, if that is in the first `within` bytes. The longer
// the run, the less likely other bytes are to look like one.
std::optional<size_t> FindMp3Frames(std::string_view bytes, size_t within, int count);

}  // namespace onnxd::audio
