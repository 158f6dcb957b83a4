// WebP, through libwebp. The container is read here, since libwebp's demuxer allocates for every
// chunk and frame, and only the first frame's colors are needed: its alpha is never decoded.
#include <webp/decode.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "engine/base/memory.h"
#include "engine/codecs/bytes.h"
#include "engine/codecs/formats.h"
#include "engine/codecs/orientation.h"
#include "engine/codecs/webp_code_groups.h"

namespace onnxd::codecs {
namespace {

constexpr size_t kRiffHeadBytes = 8;

struct Chunk {
  std::string_view type;
  std::string_view content;
  // With the type and length in front.
  std::string_view whole;
};

// Removes the first chunk from `chunks`.
absl::StatusOr<Chunk> TakeChunk(std::string_view& chunks) {
  const size_t length = chunks.size() < kRiffHeadBytes ? 0 : LittleEndian(chunks, 4, 4);
  if (kRiffHeadBytes + length > chunks.size())
    return Damaged("WebP", "a chunk is longer than what holds it");
  const Chunk chunk = {chunks.substr(0, 4), chunks.substr(kRiffHeadBytes, length),
                       chunks.substr(0, kRiffHeadBytes + length + length % 2)};
  chunks.remove_prefix(chunk.whole.size());
  return chunk;
}

bool HoldsPixels(const Chunk& chunk) { return chunk.type == "VP8 " || chunk.type == "VP8L"; }

// The first frame, which in an animation may cover only a part of the canvas.
struct Frame {
  Chunk pixels;
  int64_t left = 0;
  int64_t top = 0;
  int64_t width = 0;
  int64_t height = 0;
};

struct Container {
  ImageHeader header = {.format = ImageFormat::kWebp};
  Frame frame;
};

// `chunk` holds pixels, or is an animation's frame.
absl::StatusOr<Frame> ReadFrame(Chunk chunk) {
  constexpr size_t kFrameHeadBytes = 16;
  Frame frame;
  if (chunk.type == "ANMF") {
    if (chunk.content.size() < kFrameHeadBytes) return Damaged("WebP", "its first frame is empty");
    frame.left = 2 * LittleEndian(chunk.content, 0, 3);
    frame.top = 2 * LittleEndian(chunk.content, 3, 3);
    std::string_view parts = chunk.content.substr(kFrameHeadBytes);
    while (!HoldsPixels(chunk)) {
      ASSIGN_OR_RETURN(chunk, TakeChunk(parts));
    }
  }
  int width = 0;
  int height = 0;
  if (WebPGetInfo(Bytes(chunk.whole), chunk.whole.size(), &width, &height) == 0)
    return Damaged("WebP", "the header of its pixel data is invalid");
  frame.pixels = chunk;
  frame.width = width;
  frame.height = height;
  return frame;
}

absl::StatusOr<Container> ReadContainer(std::string_view file) {
  const size_t end = kRiffHeadBytes + LittleEndian(file, 4, 4);
  if (end > file.size()) return CutShort("WebP", file);
  constexpr size_t kSignatureBytes = 12;
  std::string_view chunks = file.substr(0, std::max(end, kSignatureBytes)).substr(kSignatureBytes);

  Container container;
  ImageHeader& header = container.header;
  Frame& frame = container.frame;
  std::string_view exif;
  std::string_view xmp;
  // Metadata counts only if these flags of the VP8X chunk announce it.
  constexpr int64_t kHasXmp = 4, kHasExif = 8;
  int64_t flags = 0;
  while (chunks.size() >= kRiffHeadBytes) {
    ASSIGN_OR_RETURN(const Chunk chunk, TakeChunk(chunks));
    if (chunk.type == "VP8X" && chunk.content.size() >= 10 && header.width == 0) {
      flags = LittleEndian(chunk.content, 0, 1);
      header.width = 1 + LittleEndian(chunk.content, 4, 3);
      header.height = 1 + LittleEndian(chunk.content, 7, 3);
    }
    if (chunk.type == "EXIF" && (flags & kHasExif) != 0 && exif.empty()) exif = chunk.content;
    if (chunk.type == "XMP " && (flags & kHasXmp) != 0 && xmp.empty()) xmp = chunk.content;
    if ((HoldsPixels(chunk) || chunk.type == "ANMF") && frame.width == 0) {
      ASSIGN_OR_RETURN(frame, ReadFrame(chunk));
      if (header.width == 0) {
        header.width = frame.width;
        header.height = frame.height;
      }
      const bool fills = frame.width == header.width && frame.height == header.height;
      if (frame.left + frame.width > header.width || frame.top + frame.height > header.height ||
          (HoldsPixels(chunk) && !fills)) {
        return Damaged("WebP", "its first frame does not fit its canvas");
      }
    }
  }
  if (frame.width == 0) return Damaged("WebP", "it has no pixel data");
  header.orientation = ReadOrientation(exif, xmp);
  return container;
}

// An upper bound on what libwebp allocates, which takes no allocator. The lossy decoder keeps some
// rows. The lossless one also keeps 4 bytes a pixel, three images of a 16th of that, and its
// tables.
absl::StatusOr<int64_t> WorkingBytes(const Frame& frame, const RunControl& control) {
  const int64_t for_rows = (128 << 10) + 256 * frame.width;
  if (frame.pixels.type != "VP8L") return for_rows;
  constexpr int64_t kBytesPerGroup = 21 << 10;
  ASSIGN_OR_RETURN(const int64_t groups, CountCodeGroups(frame.pixels.content, control));
  return for_rows + 5 * (frame.width + 3) * (frame.height + 3) + groups * kBytesPerGroup;
}

}  // namespace

absl::StatusOr<ImageHeader> ReadWebpHeader(std::string_view file) {
  ASSIGN_OR_RETURN(const Container container, ReadContainer(file));
  return container.header;
}

absl::Status DecodeWebp(std::string_view file, uint8_t* rgb, const RunControl& control) {
  ASSIGN_OR_RETURN(const Container container, ReadContainer(file));
  const auto& [header, frame] = container;
  ASSIGN_OR_RETURN(const int64_t working_bytes, WorkingBytes(frame, control));
  ASSIGN_OR_RETURN(const Reservation memory, Reservation::Make(working_bytes));

  const int64_t stride = header.width * 3;
  if (frame.width < header.width || frame.height < header.height)
    std::memset(rgb, 0, header.height * stride);
  const int64_t start = frame.top * stride + frame.left * 3;
  const std::unique_ptr<WebPIDecoder, decltype(&WebPIDelete)> decoder(
      WebPINewRGB(MODE_RGB, rgb + start, header.height * stride - start, stride), WebPIDelete);

  // libwebp has no progress callback, so it is shown the data in steps. It parses a lossless
  // header again until it has all of it, so the steps are few.
  const std::string_view data = frame.pixels.whole;
  const size_t step = std::max<size_t>(data.size() / 64, 4096);
  VP8StatusCode status = decoder ? VP8_STATUS_SUSPENDED : VP8_STATUS_OUT_OF_MEMORY;
  for (size_t shown = 0; status == VP8_STATUS_SUSPENDED && shown < data.size();) {
    RETURN_IF_ERROR(control.Check());
    shown = std::min(shown + step, data.size());
    status = WebPIUpdate(decoder.get(), Bytes(data), shown);
  }
  if (status == VP8_STATUS_OK) return absl::OkStatus();
  if (status == VP8_STATUS_OUT_OF_MEMORY)
    return absl::ResourceExhaustedError("there is not enough memory to decode the WebP file");
  return Damaged("WebP", status == VP8_STATUS_SUSPENDED ? "its pixel data ends too early"
                                                        : "its pixel data is invalid");
}

}  // namespace onnxd::codecs
