// The count follows from the entropy image, which comes after the transforms' images. All of those
// are entropy-coded, so their symbols must be read, but no pixel has to be stored.
#include "engine/codecs/webp_code_groups.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "engine/base/memory.h"
#include "engine/codecs/bytes.h"
#include "engine/codecs/formats.h"

namespace onnxd::codecs {
namespace {

constexpr int kMaxCodeLength = 15;
constexpr int kLiterals = 256;
constexpr int kLengthCodes = 24;
constexpr int kDistanceCodes = 40;
constexpr int kMaxCacheBits = 11;

// After a failure it goes on returning numbers in range, so that callers check only in loops.
class BitReader {
 public:
  explicit BitReader(std::string_view bytes) : bytes_(bytes) {}

  int Read(int count) {
    int value = 0;
    for (int i = 0; i < count; ++i, ++position_) {
      if (position_ / 8 >= bytes_.size()) return Fail();
      value |= (Bytes(bytes_)[position_ / 8] >> (position_ % 8) & 1) << i;
    }
    return value;
  }

  int Fail() {
    failed_ = true;
    return 0;
  }
  bool failed() const { return failed_; }

 private:
  std::string_view bytes_;
  size_t position_ = 0;
  bool failed_ = false;
};

// A canonical Huffman code.
class PrefixCode {
 public:
  explicit PrefixCode(std::span<const uint8_t> lengths) {
    for (int length = 1; length <= kMaxCodeLength; ++length) {
      for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
        if (lengths[symbol] != length) continue;
        symbols_.push_back(symbol);
        ++counts_[length];
      }
    }
  }

  int Read(BitReader& bits) const {
    if (symbols_.size() == 1) return symbols_[0];
    // `rank` is the code's position among those of its length.
    int rank = 0;
    int shorter_codes = 0;
    for (int length = 1; length <= kMaxCodeLength; ++length) {
      rank = 2 * rank + bits.Read(1);
      if (rank < counts_[length]) return symbols_[shorter_codes + rank];
      rank -= counts_[length];
      shorter_codes += counts_[length];
    }
    return bits.Fail();
  }

 private:
  std::array<int, kMaxCodeLength + 1> counts_ = {};
  std::vector<uint16_t> symbols_;
};

PrefixCode ReadLengthCode(BitReader& bits) {
  constexpr int kOrder[] = {17, 18, 0, 1, 2, 3, 4, 5, 16, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  std::array<uint8_t, std::size(kOrder)> lengths = {};
  const int count = 4 + bits.Read(4);
  for (int i = 0; i < count; ++i) lengths[kOrder[i]] = bits.Read(3);
  return PrefixCode(lengths);
}

PrefixCode ReadCode(BitReader& bits, int alphabet) {
  std::vector<uint8_t> lengths(std::max(alphabet, kLiterals));
  if (bits.Read(1) == 1) {  // One or two symbols, listed.
    const bool two = bits.Read(1) == 1;
    lengths[bits.Read(bits.Read(1) == 1 ? 8 : 1)] = 1;
    if (two) lengths[bits.Read(8)] = 1;
    return PrefixCode(std::span(lengths).first(alphabet));
  }
  const PrefixCode length_code = ReadLengthCode(bits);
  int tokens = bits.Read(1) == 1 ? 2 + bits.Read(2 + 2 * bits.Read(3)) : alphabet;
  int previous = 8;
  for (int symbol = 0; symbol < alphabet && tokens > 0; --tokens) {
    const int token = length_code.Read(bits);
    if (token > 0 && token < 16) previous = token;
    const int repeats = token < 16    ? 1
                        : token == 16 ? 3 + bits.Read(2)
                        : token == 17 ? 3 + bits.Read(3)
                                      : 11 + bits.Read(7);
    if (symbol + repeats > alphabet) {
      bits.Fail();
      break;
    }
    std::fill_n(lengths.begin() + symbol, repeats, token == 0 || token > 16 ? 0 : previous);
    symbol += repeats;
  }
  return PrefixCode(lengths);
}

// The length or distance of a backward reference.
int ReadCopyNumber(BitReader& bits, int prefix) {
  if (prefix < 4) return prefix + 1;
  const int extra_bits = (prefix - 2) / 2;
  return ((2 + prefix % 2) << extra_bits) + bits.Read(extra_bits) + 1;
}

int ReadCacheSize(BitReader& bits) {
  if (bits.Read(1) == 0) return 0;
  const int cache_bits = bits.Read(4);
  return cache_bits > kMaxCacheBits ? bits.Fail() : 1 << cache_bits;
}

// Reads past an image of `pixels`, and returns its largest value of red * 256 + green. Only
// literals matter, since backward references and the color cache repeat them.
absl::StatusOr<int> ScanImage(BitReader& bits, int64_t pixels, const RunControl& control) {
  const PrefixCode green = ReadCode(bits, kLiterals + kLengthCodes + ReadCacheSize(bits));
  const PrefixCode red = ReadCode(bits, kLiterals);
  const PrefixCode blue = ReadCode(bits, kLiterals);
  const PrefixCode alpha = ReadCode(bits, kLiterals);
  const PrefixCode distance = ReadCode(bits, kDistanceCodes);
  int largest = 0;
  for (int64_t symbols = 0; pixels > 0 && !bits.failed(); ++symbols) {
    if (symbols % 16384 == 0) RETURN_IF_ERROR(control.Check());
    const int symbol = green.Read(bits);
    if (symbol >= kLiterals && symbol < kLiterals + kLengthCodes) {
      pixels -= ReadCopyNumber(bits, symbol - kLiterals);
      ReadCopyNumber(bits, distance.Read(bits));
      continue;
    }
    --pixels;
    if (symbol >= kLiterals) continue;
    largest = std::max(largest, red.Read(bits) * 256 + symbol);
    blue.Read(bits);
    alpha.Read(bits);
  }
  return largest;
}

// ScanImage, for an image that has one pixel for each square block of the main one.
absl::StatusOr<int> ScanBlocks(BitReader& bits, int64_t width, int64_t height,
                               const RunControl& control) {
  const int64_t block = 4 << bits.Read(3);
  return ScanImage(bits, CeilDiv(width, block) * CeilDiv(height, block), control);
}

}  // namespace

absl::StatusOr<int64_t> CountCodeGroups(std::string_view stream, const RunControl& control) {
  constexpr int kSubtractGreen = 2, kColorIndexing = 3;
  BitReader bits(stream);
  bits.Read(8);  // The signature.
  int64_t width = 1 + bits.Read(14);
  const int64_t height = 1 + bits.Read(14);
  bits.Read(4);  // The alpha hint and the version.

  std::array<bool, 4> seen = {};
  while (bits.Read(1) == 1 && !bits.failed()) {
    const int transform = bits.Read(2);
    if (std::exchange(seen[transform], true)) bits.Fail();
    if (transform == kColorIndexing) {
      const int colors = 1 + bits.Read(8);
      RETURN_IF_ERROR(ScanImage(bits, colors, control).status());
      // Indices into a small palette are packed several to a pixel.
      width = CeilDiv(width, colors <= 2 ? 8 : colors <= 4 ? 4 : colors <= 16 ? 2 : 1);
    } else if (transform != kSubtractGreen) {
      RETURN_IF_ERROR(ScanBlocks(bits, width, height, control).status());
    }
  }
  ReadCacheSize(bits);
  int last_group = 0;
  if (bits.Read(1) == 1) {
    ASSIGN_OR_RETURN(last_group, ScanBlocks(bits, width, height, control));
  }
  if (bits.failed()) return Damaged("WebP", "its pixel data is invalid");
  return last_group + 1;
}

}  // namespace onnxd::codecs
