#include "server/processors/audio/mp3_frames.h"

#include <algorithm>
#include <cstdint>

#include "engine/codecs/bytes.h"

namespace onnxd::audio {
namespace {

// The size of the frame of Layer III or II whose header is at `at`, or else 0. The fields are those
// of ISO/IEC 11172-3 and 13818-3.
size_t Mp3FrameBytes(std::string_view bytes, size_t at) {
  // For MPEG-1's Layer III, its Layer II, and both layers of MPEG-2 and 2.5.
  constexpr int kKilobits[3][16] = {
      {0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0},
      {0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0},
      {0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0}};
  // For MPEG-2.5, a reserved version, MPEG-2 and MPEG-1.
  constexpr int kRates[4][4] = {
      {11025, 12000, 8000}, {}, {22050, 24000, 16000}, {44100, 48000, 32000}};
  if (at + 4 > bytes.size()) return 0;
  const uint8_t* header = codecs::Bytes(bytes) + at;
  const int version = header[1] >> 3 & 3;
  const int layer = 4 - (header[1] >> 1 & 3);
  if (header[0] != 0xff || header[1] < 0xe0 || (layer != 2 && layer != 3)) return 0;
  const bool is_mpeg1 = version == 3;
  const int kilobits = kKilobits[is_mpeg1 ? 3 - layer : 2][header[2] >> 4];
  const int rate = kRates[version][header[2] >> 2 & 3];
  if (kilobits == 0 || rate == 0) return 0;
  const int samples = is_mpeg1 || layer == 2 ? 1152 : 576;
  const int padding = header[2] >> 1 & 1;
  return samples / 8 * 1000 * kilobits / rate + padding;
}

}  // namespace

std::optional<size_t> FindMp3Frames(std::string_view bytes, size_t within, int count) {
  for (size_t start = 0; start < std::min(within, bytes.size()); ++start) {
    size_t at = start;
    int found = 0;
    while (const size_t size = Mp3FrameBytes(bytes, at)) {
      if (++found == count) return start;
      at += size;
    }
  }
  return std::nullopt;
}

}  // namespace onnxd::audio
