#include "engine/codecs/orientation.h"

#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "engine/codecs/bytes.h"

namespace onnxd::codecs {
namespace {

// An EXIF record is a TIFF file, and the orientation is a tag in its first directory.
std::optional<int64_t> ExifOrientation(std::string_view exif) {
  constexpr int64_t kOrientationTag = 0x112;
  constexpr int64_t kEntryBytes = 12;
  constexpr int64_t kShort = 3, kLong = 4, kSignedShort = 8, kSignedLong = 9;
  constexpr std::string_view kPrefix("Exif\0\0", 6);

  while (exif.starts_with(kPrefix)) exif.remove_prefix(kPrefix.size());
  if (exif.size() < 8 || !(exif.starts_with("II") || exif.starts_with("MM"))) return std::nullopt;
  const auto number = exif[0] == 'I' ? LittleEndian : BigEndian;
  int64_t at = number(exif, 4, 4) + 2;
  if (at > std::ssize(exif)) return std::nullopt;
  for (int64_t left = number(exif, at - 2, 2); left > 0 && at + kEntryBytes <= std::ssize(exif);
       --left, at += kEntryBytes) {
    if (number(exif, at, 2) != kOrientationTag) continue;
    const int64_t type = number(exif, at + 2, 2);
    const int64_t count = number(exif, at + 4, 4);
    const int bytes = type == kShort || type == kSignedShort ? 2
                      : type == kLong || type == kSignedLong ? 4
                                                             : 0;
    // Values of more than 4 bytes in all are stored elsewhere, which no orientation needs.
    return count >= 1 && count * bytes <= 4 ? number(exif, at + 8, bytes) : 0;
  }
  return std::nullopt;
}

// XMP has it as an attribute or as an element.
int64_t XmpOrientation(std::string_view xmp) {
  constexpr std::string_view kName = "tiff:Orientation";
  for (size_t at = xmp.find(kName); at != std::string_view::npos; at = xmp.find(kName)) {
    xmp.remove_prefix(at + kName.size());
    if ((absl::ConsumePrefix(&xmp, "=\"") || absl::ConsumePrefix(&xmp, ">")) && !xmp.empty() &&
        absl::ascii_isdigit(xmp[0])) {
      return xmp[0] - '0';
    }
  }
  return 0;
}

}  // namespace

Orientation ReadOrientation(std::string_view exif, std::string_view xmp) {
  const std::optional<int64_t> from_exif = ExifOrientation(exif);
  const int64_t code = from_exif ? *from_exif : XmpOrientation(xmp);
  return {.transpose = code >= 5 && code <= 8,
          .mirror_x = code == 2 || code == 3 || code == 6 || code == 7,
          .mirror_y = code == 3 || code == 4 || code == 7 || code == 8};
}

}  // namespace onnxd::codecs
