#include "server/processors/audio/audio_file.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/codecs/bytes.h"
#include "server/processors/audio/mp3_frames.h"
#include "server/processors/audio/ogg_file.h"

namespace onnxd::audio {
namespace {

using codecs::BigEndian;
using codecs::Bytes;
using codecs::LittleEndian;

constexpr std::string_view kFormats = "WAV, FLAC, Ogg or MP3";
// No real file has this many chunks, blocks or tags before its samples.
constexpr int kMaxBlocks = 1000;
constexpr size_t kMaxMp3LeadBytes = 4096;

struct Signature {
  std::string_view format;
  size_t offset;
  std::string_view bytes;
};

constexpr Signature kOtherFormats[] = {
    {"M4A or MP4", 4, "ftyp"},
    {"WebM or Matroska", 0, "\x1a\x45\xdf\xa3"},
    {"AIFF", 8, "AIF"},
    {"AMR", 0, "#!AMR"},
    {"AU", 0, ".snd"},
    {"AVI", 8, "AVI "},
    {"CAF", 0, "caff"},
    {"MPEG video", 0, {"\0\0\1\xba", 4}},
    {"NIST SPHERE", 0, "NIST_1A"},
    {"WMA", 0, "\x30\x26\xb2\x75"},
    {"big-endian WAV", 0, "RIFX"},
};

bool HasAt(std::string_view file, size_t offset, std::string_view bytes) {
  return offset <= file.size() && file.substr(offset).starts_with(bytes);
}

// The layer field of an MPEG frame's header, or -1 if the file starts with none.
int MpegLayerBits(std::string_view file) {
  return file.size() >= 2 && BigEndian(file, 0, 2) >> 5 == 0x7ff ? Bytes(file)[1] >> 1 & 3 : -1;
}

// The name of a format that onnxd recognizes but does not decode, or else empty.
std::string_view OtherFormat(std::string_view file) {
  for (const Signature& signature : kOtherFormats) {
    if (HasAt(file, signature.offset, signature.bytes)) return signature.format;
  }
  return MpegLayerBits(file) == 0 ? "AAC" : "";
}

absl::Status NotAudio(std::string_view file) {
  const std::string advice = absl::StrCat("send the bytes of a ", kFormats, " file");
  const std::string_view text = absl::StripAsciiWhitespace(file.substr(0, 1024));
  for (const std::string_view start : {"data:", "UklGR", "ZkxhQ", "T2dnU", "SUQz"}) {
    if (text.starts_with(start)) return Invalid("the audio is base64 text; %s", advice);
  }
  if (!text.empty() && std::ranges::none_of(text, absl::ascii_iscntrl)) {
    // A URL may hold a secret, so it is not quoted.
    if (absl::StrContains(text.substr(0, 16), "://"))
      return Invalid("the audio is a URL, and onnxd fetches nothing; %s", advice);
    if (file.size() < 256) return Invalid("the audio is the text %s; %s", Quoted(text), advice);
  }
  return Invalid("the audio is not a %s file: it starts with %s", kFormats,
                 Quoted(file.substr(0, 12)));
}

absl::StatusOr<std::string_view> WithoutId3Tags(std::string_view file) {
  constexpr size_t kHeaderBytes = 10;
  for (int count = 0; count < kMaxBlocks && file.starts_with("ID3"); ++count) {
    if (file.size() < kHeaderBytes) return CutShort(kMp3);
    size_t size = 0;
    for (const char digit : file.substr(6, 4)) size = size << 7 | (digit & 0x7f);
    const bool has_footer = (file[5] & 0x10) != 0;
    size += (has_footer ? 2 : 1) * kHeaderBytes;
    if (size >= file.size()) return CutShort(kMp3);
    file.remove_prefix(size);
  }
  return file;
}

std::string ChunkHeader(std::string_view id, size_t size) {
  std::string header(id);
  for (int shift = 0; shift < 32; shift += 8) header += static_cast<char>(size >> shift);
  return header;
}

// The samples in `rest`, which is all that follows the header of the data chunk.
absl::StatusOr<std::string_view> WavSamples(std::string_view file, std::string_view rest,
                                            size_t declared, size_t declared_by_rf64) {
  if (declared == UINT32_MAX && declared_by_rf64 != 0) declared = declared_by_rf64;
  // A program that writes to a pipe cannot go back to fill in the sizes. It leaves 0 there, or
  // nearly 2 or 4 GiB.
  constexpr size_t kLeastPlaceholder = 0x7ff00000;
  const bool is_complete = LittleEndian(file, 4, 4) + 8 == std::ssize(file);
  if (declared >= kLeastPlaceholder || (declared == 0 && !is_complete)) return rest;
  // Some programs count the header too, so only a size beyond that shows a cut.
  if (declared > file.size()) return CutShort("WAV");
  return rest.substr(0, declared);
}

absl::StatusOr<AudioFile> ExamineWav(std::string_view file) {
  constexpr size_t kLeastFormatBytes = 16;
  constexpr size_t kMostFormatBytes = 1024;
  constexpr int kMpegTag = 0x55;
  std::string_view format;
  size_t rf64_size = 0;
  std::string_view rest = file.substr(std::min<size_t>(12, file.size()));
  for (int count = 0; count < kMaxBlocks; ++count) {
    if (rest.size() < 8) return CutShort("WAV");
    const std::string_view id = rest.substr(0, 4);
    const size_t size = LittleEndian(rest, 4, 4);
    rest.remove_prefix(8);
    if (id == "data") {
      if (format.size() < kLeastFormatBytes || format.size() > kMostFormatBytes)
        return Damaged("WAV", "no valid format chunk comes before its samples");
      ASSIGN_OR_RETURN(const std::string_view samples, WavSamples(file, rest, size, rf64_size));
      if (LittleEndian(format, 0, 2) == kMpegTag) return AudioFile{.format = kMp3, .body = samples};
      const std::string chunks = absl::StrCat("WAVE", ChunkHeader("fmt ", format.size()), format,
                                              ChunkHeader("data", samples.size()));
      return AudioFile{"WAV", ChunkHeader("RIFF", chunks.size() + samples.size()) + chunks,
                       samples};
    }
    const size_t padded = size + size % 2;
    if (padded > rest.size()) return CutShort("WAV");
    if (id == "fmt ") format = rest.substr(0, padded);
    if (id == "ds64" && size >= 16 && LittleEndian(rest, 12, 4) == 0)
      rf64_size = LittleEndian(rest, 8, 4);
    rest.remove_prefix(padded);
  }
  return Damaged("WAV", "it has no data chunk");
}

absl::StatusOr<AudioFile> ExamineFlac(std::string_view file) {
  constexpr size_t kStreamInfoEnd = 42;
  constexpr uint8_t kLastBlock = 0x80;
  if (file.size() < kStreamInfoEnd) return CutShort("FLAC");
  if ((BigEndian(file, 4, 4) & INT32_MAX) != kStreamInfoEnd - 8)
    return Damaged("FLAC", "it does not start with STREAMINFO");
  std::string header(file.substr(0, kStreamInfoEnd));
  header[4] = static_cast<char>(kLastBlock);
  file.remove_prefix(4);
  for (int count = 0; count < kMaxBlocks; ++count) {
    if (file.size() < 4 || BigEndian(file, 1, 3) + 4 > std::ssize(file)) return CutShort("FLAC");
    const bool is_last = (Bytes(file)[0] & kLastBlock) != 0;
    file.remove_prefix(4 + BigEndian(file, 1, 3));
    // A frame has up to 8 channels of 65,535 samples, in three buffers of int32.
    if (is_last) return AudioFile{"FLAC", std::move(header), file, 7 << 20};
  }
  return Damaged("FLAC", "its metadata does not end");
}

}  // namespace

absl::Status CutShort(std::string_view format) {
  return Invalid("the %s file is cut short", format);
}

absl::Status Damaged(std::string_view format, std::string_view reason) {
  return Invalid("the %s file is damaged: %s", format, reason);
}

absl::StatusOr<AudioFile> ExamineFile(std::string_view file, const RunControl& control) {
  if (file.empty()) return Invalid("the audio file is empty");
  const bool is_tagged = file.starts_with("ID3");
  ASSIGN_OR_RETURN(file, WithoutId3Tags(file));
  if ((file.starts_with("RIFF") || file.starts_with("RF64")) &&
      (file.size() < 12 || HasAt(file, 8, "WAVE"))) {
    return ExamineWav(file);
  }
  if (file.starts_with("fLaC")) return ExamineFlac(file);
  if (file.starts_with("OggS")) return ExamineOgg(file, control);
  // Layers III and II. Layer I is not in use, and starts like text in UTF-16.
  const bool is_mpeg = MpegLayerBits(file) == 1 || MpegLayerBits(file) == 2;
  if (const std::string_view format = OtherFormat(file); !format.empty() && !is_mpeg)
    return Invalid("the audio is in %s format; convert it to %s", format, kFormats);
  if (is_mpeg || is_tagged) return AudioFile{.format = kMp3, .body = file};
  // A recording of a stream starts within a frame, and some encoders start with padding.
  if (const std::optional<size_t> start = FindMp3Frames(file, kMaxMp3LeadBytes, /*count=*/8))
    return AudioFile{.format = kMp3, .body = file.substr(*start)};
  return NotAudio(file);
}

}  // namespace onnxd::audio
