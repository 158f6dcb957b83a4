// Tells a file's format from its first bytes, and names what was sent in place of an image.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "engine/base/text.h"
#include "engine/codecs/formats.h"

namespace onnxd::codecs {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kJpegSignature = "\xff\xd8\xff";
constexpr std::string_view kPngSignature = "\x89PNG\r\n\x1a\n";
// Text is judged by this many bytes.
constexpr size_t kTextBytes = 1024;

struct Signature {
  std::string_view format;
  size_t offset;
  std::string_view bytes;
};

constexpr Signature kOtherFormats[] = {
    {"GIF", 0, "GIF87a"},       {"GIF", 0, "GIF89a"},         {"TIFF", 0, "II*\0"sv},
    {"TIFF", 0, "MM\0*"sv},     {"TIFF", 0, "II+\0"sv},       {"TIFF", 0, "MM\0+"sv},
    {"PDF", 0, "%PDF-"},        {"JPEG 2000", 4, "jP  \r\n"}, {"JPEG 2000", 0, "\xff\x4f\xff\x51"},
    {"JPEG XL", 4, "JXL \r\n"}, {"JPEG XL", 0, "\xff\x0a"},   {"Photoshop", 0, "8BPS\0"sv},
    {"ICO", 0, "\0\0\1\0"sv},
};

bool HasAt(std::string_view file, size_t offset, std::string_view bytes) {
  return offset <= file.size() && file.substr(offset).starts_with(bytes);
}

// The name of a format that onnxd recognizes but does not decode, or else empty.
std::string_view OtherFormat(std::string_view file) {
  if (HasAt(file, 4, "ftyp")) {
    const std::string_view brands = file.substr(8, 32);
    if (absl::StrContains(brands, "avif") || absl::StrContains(brands, "avis")) return "AVIF";
    for (const std::string_view brand : {"heic", "heix", "hevc", "mif1", "msf1"}) {
      if (absl::StrContains(brands, brand)) return "HEIC";
    }
    return "MP4 or QuickTime";
  }
  for (const Signature& signature : kOtherFormats) {
    if (HasAt(file, signature.offset, signature.bytes)) return signature.format;
  }
  // The zeros are the high bytes of the header's size, and tell a bitmap from "BMW.jpg".
  if (file.starts_with("BM") && HasAt(file, 16, "\0\0"sv)) return "BMP";
  if (file.size() > 2 && file[0] == 'P' && file[1] >= '1' && file[1] <= '7' &&
      absl::ascii_isspace(file[2])) {
    return "PNM";
  }
  const std::string_view start = file.substr(0, kTextBytes);
  if (absl::StrContainsIgnoreCase(start, "<html")) return "HTML";
  if (absl::StrContains(start, "<svg")) return "SVG";
  return "";
}

absl::Status NotAnImage(std::string_view file) {
  if (file.empty()) return Invalid("the image is empty");
  if (kJpegSignature.starts_with(file)) return CutShort("JPEG", file);
  if (kPngSignature.starts_with(file)) return CutShort("PNG", file);
  if (file.starts_with("RIFF") && file.size() < 12) return CutShort("WebP", file);

  constexpr std::string_view kAdvice = "send the bytes of a JPEG, PNG or WebP file";
  const std::string_view text = absl::StripAsciiWhitespace(file.substr(0, kTextBytes));
  if (file.starts_with("\x89PNG\x1a")) {
    return Invalid(
        "the image is a PNG file whose line breaks were dropped, as curl's -d does; use "
        "--data-binary @FILE");
  }
  if (text.starts_with("--") && absl::StrContainsIgnoreCase(text, "Content-Disposition:"))
    return Invalid("the image is a multipart form; %s, as curl's --data-binary @FILE does",
                   kAdvice);
  if (absl::StartsWithIgnoreCase(text, "data:"))
    return Invalid("the image is a data: URL; %s", kAdvice);
  for (const std::string_view encoded_signature : {"/9j/", "iVBORw0KGgo", "UklGR"}) {
    if (text.starts_with(encoded_signature))
      return Invalid("the image is base64 text; %s", kAdvice);
  }
  if (std::ranges::none_of(text, [](char c) { return absl::ascii_iscntrl(c); })) {
    // A URL may hold a secret, so it is not quoted.
    if (absl::StrContains(text.substr(0, 16), "://"))
      return Invalid("the image is a URL, and onnxd fetches nothing; %s", kAdvice);
    if (file.size() <= kTextBytes && text.find_first_of("./\\") != std::string_view::npos)
      return Invalid("the image is the path or text %s; %s", Quoted(text), kAdvice);
  }
  return Invalid("the image is not a JPEG, PNG or WebP file: it starts with %s",
                 Quoted(file.substr(0, 12)));
}

}  // namespace

absl::StatusOr<ImageFormat> IdentifyFormat(std::string_view file) {
  if (file.starts_with(kJpegSignature)) return ImageFormat::kJpeg;
  if (file.starts_with(kPngSignature)) return ImageFormat::kPng;
  if (file.starts_with("RIFF") && HasAt(file, 8, "WEBP")) return ImageFormat::kWebp;
  if (const std::string_view format = OtherFormat(file); !format.empty())
    return Unsupported("the image is in %s format; convert it to JPEG, PNG or WebP", format);
  return NotAnImage(file);
}

}  // namespace onnxd::codecs
