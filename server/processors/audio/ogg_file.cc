#include "server/processors/audio/ogg_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "engine/base/status.h"
#include "engine/codecs/bytes.h"
#include "server/processors/audio/libraries.h"

namespace onnxd::audio {
namespace {

using codecs::Bytes;
using codecs::LittleEndian;

constexpr std::string_view kOgg = "Ogg";

// The fields of a page's header, from RFC 3533.
constexpr size_t kFlagsAt = 5;
constexpr size_t kSerialAt = 14;
constexpr size_t kSequenceAt = 18;
constexpr size_t kSegmentCountAt = 26;
constexpr size_t kFixedHeaderBytes = 27;
constexpr int kContinuesPacket = 1;
constexpr int kEndsStream = 4;
constexpr size_t kFullSegment = 255;

// Vorbis has three header packets: identification, comments and setup.
constexpr size_t kSetupPacket = 2;
constexpr size_t kMaxHeaderBytes = 256 << 10;

struct Page {
  // The length of each segment. One that is not full ends a packet.
  std::string_view Segments() const { return header.substr(kFixedHeaderBytes); }
  bool Has(int flag) const { return (header[kFlagsAt] & flag) != 0; }

  std::string_view header;
  std::string_view body;
};

bool HasRightChecksum(const Page& page) {
  std::array<unsigned char, kFixedHeaderBytes + 255> header{};
  std::memcpy(header.data(), page.header.data(), page.header.size());
  // It writes only to the header.
  ogg_page copy{header.data(), std::ssize(page.header), const_cast<uint8_t*>(Bytes(page.body)),
                std::ssize(page.body)};
  ogg_page_checksum_set(&copy);
  return std::memcmp(header.data(), page.header.data(), page.header.size()) == 0;
}

absl::StatusOr<Page> TakePage(std::string_view& rest) {
  if (rest.size() < kFixedHeaderBytes) return CutShort(kOgg);
  Page page{.header = rest.substr(0, kFixedHeaderBytes + Bytes(rest)[kSegmentCountAt])};
  if (!rest.starts_with("OggS") || rest[4] != 0) return Damaged(kOgg, "a page has no header");
  size_t size = 0;
  for (const uint8_t length : page.Segments()) size += length;
  if (kFixedHeaderBytes + Bytes(rest)[kSegmentCountAt] + size > rest.size()) return CutShort(kOgg);
  page.body = rest.substr(page.header.size(), size);
  rest.remove_prefix(page.header.size() + size);
  if (!HasRightChecksum(page)) return Damaged(kOgg, "a page's checksum is wrong");
  return page;
}

struct Packets {
  void Add(const Page& page) {
    std::string_view body = page.body;
    for (const uint8_t length : page.Segments()) {
      if (count < starts.size() && starts[count].size() < kMaxHeaderBytes)
        starts[count] += body.substr(0, length);
      body.remove_prefix(length);
      unfinished += length;
      longest = std::max(longest, unfinished);
      if (length == kFullSegment) continue;
      ++count;
      unfinished = 0;
    }
  }

  // The first packets, each cut to about kMaxHeaderBytes.
  std::array<std::string, kSetupPacket + 1> starts;
  size_t count = 0;
  int64_t unfinished = 0;
  int64_t longest = 0;
};

// Reads a Vorbis header's fields. Those past its end are 0.
class BitReader {
 public:
  explicit BitReader(std::string_view bytes) : bytes_(bytes) {}

  int64_t Read(int64_t count) {
    int64_t value = 0;
    for (int bit = 0; bit < count; ++bit, ++position_) {
      if (position_ / 8 < bytes_.size())
        value |= int64_t{Bytes(bytes_)[position_ / 8] >> position_ % 8 & 1} << bit;
    }
    return value;
  }
  void Skip(int64_t count) { position_ += count; }
  bool overran() const { return position_ > 8 * bytes_.size(); }

 private:
  std::string_view bytes_;
  size_t position_ = 0;
};

void SkipCodewordLengths(BitReader& bits, int64_t entries) {
  const bool is_ordered = bits.Read(1) != 0;
  if (is_ordered) {
    bits.Skip(5);
    for (int64_t left = entries; left > 0 && !bits.overran();)
      left -= bits.Read(std::bit_width<uint64_t>(left));
  } else if (const bool is_sparse = bits.Read(1) != 0; is_sparse) {
    for (int64_t i = 0; i < entries && !bits.overran(); ++i) bits.Skip(5 * bits.Read(1));
  } else {
    bits.Skip(5 * entries);
  }
}

// Passes over a codebook, as section 3.2.1 of the Vorbis I specification lays it out, and returns
// the size of the tables that libvorbis builds for it.
int64_t ReadCodebook(BitReader& bits) {
  bits.Skip(24);
  const int64_t dimensions = bits.Read(16);
  const int64_t entries = bits.Read(24);
  SkipCodewordLengths(bits, entries);
  if (const int64_t lookup_type = bits.Read(4); lookup_type != 0) {
    bits.Skip(64);
    const int64_t value_bits = bits.Read(4) + 1;
    int64_t values = entries * dimensions;
    if (lookup_type == 1 && values > 0) {
      // The largest whole root. The half keeps rounding from losing an exact one.
      const double root =
          std::pow(static_cast<double>(entries) + 0.5, 1 / static_cast<double>(dimensions));
      values = static_cast<int64_t>(root);
    }
    bits.Skip(1 + values * value_bits);
  }
  return entries * (4 * dimensions + 32);
}

absl::StatusOr<int64_t> VorbisTableBytes(std::string_view setup) {
  // Each residue has a table that may be as large as a codebook's.
  constexpr int kMaxResidues = 64;
  // Encoders' largest codebooks take about 0.4 MB.
  constexpr int64_t kMaxCodebookBytes = 4 << 20;
  if (!setup.starts_with("\5vorbis")) return Damaged(kOgg, "it has no Vorbis setup header");
  BitReader bits(setup.substr(7));
  int64_t total = 0;
  int64_t largest = 0;
  for (int64_t count = bits.Read(8) + 1; count > 0; --count) {
    const int64_t bytes = ReadCodebook(bits);
    if (bytes > kMaxCodebookBytes || bits.overran())
      return Damaged(kOgg, "a Vorbis codebook is too large");
    total += bytes;
    largest = std::max(largest, bytes);
  }
  return total + kMaxResidues * largest;
}

absl::StatusOr<int64_t> CodecBytes(const Packets& packets) {
  constexpr int64_t kChannelBytes = 256 << 10;
  // A packet is buffered, and the comments in it are copied one by one.
  const int64_t packet_bytes = 12 * packets.longest;
  const std::string_view first = packets.starts[0];
  if (first.size() > 11 && first.starts_with("OpusHead"))
    return packet_bytes + Bytes(first)[9] * kChannelBytes;
  if (first.size() > 11 && first.starts_with("\1vorbis")) {
    if (packets.count <= kSetupPacket) return CutShort(kOgg);
    ASSIGN_OR_RETURN(const int64_t table_bytes, VorbisTableBytes(packets.starts[kSetupPacket]));
    return packet_bytes + Bytes(first)[11] * kChannelBytes + table_bytes;
  }
  return Invalid("the Ogg file holds neither Vorbis nor Opus");
}

}  // namespace

absl::StatusOr<AudioFile> ExamineOgg(std::string_view file, const RunControl& control) {
  absl::Status several = Invalid("the Ogg file holds several streams; send one at a time");
  Packets packets;
  std::string_view rest = file;
  // A recording that was stopped between two pages has no mark at its end.
  for (int64_t index = 0; !rest.empty(); ++index) {
    RETURN_IF_ERROR(control.Check());
    ASSIGN_OR_RETURN(const Page page, TakePage(rest));
    if (LittleEndian(page.header, kSerialAt, 4) != LittleEndian(file, kSerialAt, 4)) return several;
    if (LittleEndian(page.header, kSequenceAt, 4) != LittleEndian(file, kSequenceAt, 4) + index ||
        page.Has(kContinuesPacket) != (packets.unfinished > 0)) {
      return Damaged(kOgg, "a page is missing");
    }
    packets.Add(page);
    if (page.Has(kEndsStream)) break;
  }
  if (rest.starts_with("OggS")) return several;
  if (packets.unfinished > 0) return CutShort(kOgg);
  ASSIGN_OR_RETURN(const int64_t codec_bytes, CodecBytes(packets));
  file.remove_suffix(rest.size());
  return AudioFile{.format = kOgg, .body = file, .codec_bytes = codec_bytes};
}

}  // namespace onnxd::audio
