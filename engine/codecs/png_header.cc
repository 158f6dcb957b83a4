// A PNG file's size and orientation. libpng would inflate every text chunk to find these, and would
// see those that follow the pixels only after decoding them.
#include <zlib.h>

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "engine/base/memory.h"
#include "engine/codecs/bytes.h"
#include "engine/codecs/formats.h"
#include "engine/codecs/orientation.h"

namespace onnxd::codecs {
namespace {

// Pillow refuses a file with more compressed text than this in one chunk. Here the rest is ignored.
constexpr size_t kMaxTextBytes = 1 << 20;
constexpr size_t kSignatureBytes = 8;
// A chunk's length and type come before its content, and its checksum after.
constexpr size_t kChunkHeadBytes = 8;
constexpr size_t kChecksumBytes = 4;

// Removes a field and its delimiter from the front of `text`, and returns the field.
std::string_view TakeField(std::string_view& text, char delimiter = '\0') {
  const std::string_view field = text.substr(0, text.find(delimiter));
  text.remove_prefix(std::min(field.size() + 1, text.size()));
  return field;
}

// The value of a tEXt, zTXt or iTXt chunk.
struct Text {
  std::string_view bytes;
  bool compressed = false;

  // `content` is what follows the chunk's keyword.
  static Text Parse(std::string_view type, std::string_view content) {
    if (type == "tEXt" || content.size() < 2) return {content};
    if (type == "zTXt") return {content.substr(1), true};
    const bool compressed = content[0] != 0;
    content.remove_prefix(2);
    TakeField(content);  // The language.
    TakeField(content);  // The translated keyword.
    return {content, compressed};
  }

  // The first kMaxTextBytes, as far as they can be read.
  std::string Read() const {
    if (!compressed) return std::string(bytes.substr(0, kMaxTextBytes));
    std::string text(kMaxTextBytes, '\0');
    uLongf size = text.size();
    uncompress(reinterpret_cast<Bytef*>(text.data()), &size, Bytes(bytes),
               std::min(bytes.size(), kMaxTextBytes));
    text.resize(size);
    return text;
  }
};

// ImageMagick stores EXIF as text: three lines of heading, and then lines of hexadecimal digits.
std::string DecodeRawProfile(std::string_view text) {
  for (int line = 0; line < 3; ++line) TakeField(text, '\n');
  std::string digits(text);
  std::erase_if(digits, [](char c) { return absl::ascii_isspace(c); });
  digits.resize(digits.size() / 2 * 2);
  std::string exif;
  return absl::HexStringToBytes(digits, &exif) ? exif : std::string();
}

absl::StatusOr<Orientation> FindOrientation(std::string_view chunks) {
  std::string_view exif;
  Text raw_profile;
  Text xmp;
  while (chunks.size() >= kChunkHeadBytes) {
    const size_t length = BigEndian(chunks, 0, 4);
    const std::string_view type = chunks.substr(4, 4);
    if (type == "IEND" || kChunkHeadBytes + length + kChecksumBytes > chunks.size()) break;
    std::string_view content = chunks.substr(kChunkHeadBytes, length);
    chunks.remove_prefix(kChunkHeadBytes + length + kChecksumBytes);
    if (type == "eXIf") exif = content;
    if (type != "tEXt" && type != "zTXt" && type != "iTXt") continue;
    const std::string_view keyword = TakeField(content);
    if (keyword == "exif" && type == "tEXt") exif = content;
    if (keyword == "Raw profile type exif") raw_profile = Text::Parse(type, content);
    if (keyword == "XML:com.adobe.xmp") xmp = Text::Parse(type, content);
  }
  if (!exif.empty()) raw_profile = {};
  const auto most_bytes = [](const Text& text) {
    return text.compressed ? kMaxTextBytes : std::min(text.bytes.size(), kMaxTextBytes);
  };
  ASSIGN_OR_RETURN(const Reservation memory,
                   Reservation::Make(3 * most_bytes(raw_profile) + most_bytes(xmp)));
  const std::string profile = DecodeRawProfile(raw_profile.Read());
  return ReadOrientation(exif.empty() ? profile : exif, xmp.Read());
}

}  // namespace

absl::StatusOr<ImageHeader> ReadPngHeader(std::string_view file) {
  const std::string_view chunks = file.substr(kSignatureBytes);
  if (chunks.size() < kChunkHeadBytes + 8) return CutShort("PNG", file);
  if (chunks.substr(4, 4) == "CgBI")
    return Unsupported("the PNG file is in Apple's CgBI form; save it as a standard PNG");
  if (chunks.substr(4, 4) != "IHDR") return Damaged("PNG", "its first chunk is not IHDR");
  const int64_t width = BigEndian(chunks, kChunkHeadBytes, 4);
  const int64_t height = BigEndian(chunks, kChunkHeadBytes + 4, 4);
  if (std::min(width, height) == 0 || std::max(width, height) > INT32_MAX)
    return Damaged("PNG", absl::StrFormat("its size is %dx%d", width, height));
  ASSIGN_OR_RETURN(const Orientation orientation, FindOrientation(chunks));
  return ImageHeader{ImageFormat::kPng, width, height, orientation};
}

}  // namespace onnxd::codecs
