#include "server/cli/formats/npy.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/wire_tensor.h"

namespace onnxd {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kCodePointBytes = 4;

constexpr std::array<std::pair<std::string_view, DType>, 14> kTypes = {{
    {"b1", DType::kBool},
    {"i1", DType::kInt8},
    {"i2", DType::kInt16},
    {"i4", DType::kInt32},
    {"i8", DType::kInt64},
    {"u1", DType::kUint8},
    {"u2", DType::kUint16},
    {"u4", DType::kUint32},
    {"u8", DType::kUint64},
    {"f2", DType::kFloat16},
    {"f4", DType::kFloat32},
    {"f8", DType::kFloat64},
    {"c8", DType::kComplex64},
    {"c16", DType::kComplex128},
}};

struct Header {
  DType dtype = DType::kString;
  char kind = 0;
  int64_t item_bytes = 0;
  // The unit of byte swapping: the size of a number in a big-endian file, and otherwise 1.
  int64_t swap_bytes = 1;
  bool fortran_order = false;
  Shape shape;
};

absl::Status ReadType(std::string_view descr, Header& header) {
  if (descr.ends_with('O')) {
    return Invalid("it holds pickled Python objects; save strings with array.astype(str)");
  }
  uint32_t size = 0;
  const auto* const known =
      std::ranges::find_if(kTypes, [&](const auto& type) { return descr.substr(1) == type.first; });
  header.kind = descr[1];
  const bool is_string = header.kind == 'S' || header.kind == 'U';
  if (!absl::SimpleAtoi(descr.substr(2), &size) || (known == kTypes.end() && !is_string)) {
    return Invalid("its element type %s is not one of ONNX's", Quoted(descr));
  }
  if (!is_string) header.dtype = known->second;
  header.item_bytes = header.kind == 'U' ? kCodePointBytes * size : size;
  if (descr[0] == '>' && header.kind != 'S') {
    header.swap_bytes = header.kind == 'U' ? kCodePointBytes : header.kind == 'c' ? size / 2 : size;
  }
  return absl::OkStatus();
}

// Takes the header off the front of `bytes`.
absl::StatusOr<Header> ReadHeader(std::string_view& bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < 12) {
    return Invalid("it is not a .npy file%s",
                   bytes.starts_with("PK") ? ", but a zip archive such as .npz" : "");
  }
  const size_t length_bytes = bytes[kMagic.size()] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, bytes.data() + kMagic.size() + 2, length_bytes);
  bytes.remove_prefix(kMagic.size() + 2 + length_bytes);
  const std::string_view text = bytes.substr(0, length);
  bytes.remove_prefix(text.size());
  std::string_view descr;
  std::string_view sizes;
  if (!RE2::PartialMatch(text, R"('descr':\s*'([<>|=]\w[^']*)')", &descr) ||
      !RE2::PartialMatch(text, R"('shape':\s*\(([\d, ]*)\))", &sizes)) {
    return Invalid("its header is not that of a plain array: %s", Quoted(text.substr(0, 100)));
  }
  Header header{.fortran_order = RE2::PartialMatch(text, R"('fortran_order':\s*True)")};
  RETURN_IF_ERROR(ReadType(descr, header));
  for (const std::string_view size : absl::StrSplit(sizes, ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(size, &header.shape.emplace_back())) {
      return Invalid("its shape (%s) is too large", sizes);
    }
  }
  return header;
}

// Where a file in Fortran order keeps the element that is number `index` in row-major order.
int64_t FortranIndex(Dims shape, int64_t index) {
  int64_t position = 0;
  for (size_t axis = shape.size(); axis-- > 0;) {
    position = position * shape[axis] + index % shape[axis];
    index /= shape[axis];
  }
  return position;
}

std::string Utf32ToUtf8(std::string_view units) {
  std::string text;
  for (size_t i = 0; i < units.size(); i += kCodePointBytes) {
    uint32_t code = 0;
    std::memcpy(&code, units.data() + i, sizeof code);
    const int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    text += static_cast<char>((trailing == 0 ? 0 : 0xff80 >> trailing) | code >> (6 * trailing));
    for (int k = trailing - 1; k >= 0; --k)
      text += static_cast<char>(0x80 | (code >> (6 * k) & 63));
  }
  return text;
}

}  // namespace

absl::StatusOr<Tensor> ParseNpy(std::string_view bytes) {
  ASSIGN_OR_RETURN(const Header header, ReadHeader(bytes));
  ASSIGN_OR_RETURN(const int64_t count, CountWireElements(header.shape));
  const int64_t needed = MultiplySizes(count, header.item_bytes);
  if (needed != std::ssize(bytes)) {
    return Invalid("%v%s needs %d bytes, but the file holds %d", header.dtype,
                   ShapeString(header.shape), needed, bytes.size());
  }
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(header.dtype, header.shape));
  std::string item;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t position = header.fortran_order ? FortranIndex(header.shape, i) : i;
    item = bytes.substr(position * header.item_bytes, header.item_bytes);
    for (auto at = item.begin(); header.swap_bytes > 1 && at != item.end();
         at += header.swap_bytes) {
      std::reverse(at, at + header.swap_bytes);
    }
    if (header.dtype == DType::kBool) item[0] = item[0] != 0 ? 1 : 0;
    if (header.dtype != DType::kString) {
      std::memcpy(tensor.mutable_data() + i * header.item_bytes, item.data(), item.size());
      continue;
    }
    std::string& text = tensor.mutable_data<std::string>()[i];
    text = header.kind == 'U' ? Utf32ToUtf8(item) : item;
    text.erase(text.find_last_not_of('\0') + 1);
  }
  return tensor;
}

absl::StatusOr<std::string> SerializeNpy(const Tensor& tensor) {
  const bool is_string = tensor.dtype() == DType::kString;
  const auto* const known =
      std::ranges::find_if(kTypes, [&](const auto& type) { return tensor.dtype() == type.second; });
  if (known == kTypes.end() && !is_string) {
    return Unsupported("NumPy has no %v; use the .pb format", tensor.dtype());
  }
  size_t width = 1;
  for (int64_t i = 0; is_string && i < tensor.size(); ++i) {
    width = std::max(width, tensor.data<std::string>()[i].size());
  }
  ASSIGN_OR_RETURN(const Reservation memory,
                   Reservation::Make(MultiplySizes(tensor.size(), width)));
  std::string header = absl::StrCat(
      "{'descr': '", is_string ? absl::StrCat("|S", width) : absl::StrCat("<", known->first),
      "', 'fortran_order': False, 'shape': (", absl::StrJoin(tensor.shape(), ", "),
      tensor.rank() == 1 ? ",), }" : "), }");
  // The magic, the version and the length come first, and the data starts on a multiple of 64.
  constexpr int64_t kPrefixBytes = 10;
  header.resize(RoundUp(kPrefixBytes + std::ssize(header) + 1, 64) - kPrefixBytes - 1, ' ');
  header += '\n';
  std::string bytes(kMagic);
  bytes += {1, 0, static_cast<char>(header.size()), static_cast<char>(header.size() >> 8)};
  bytes += header;
  if (!is_string) return bytes.append(tensor.data<char>(), tensor.byte_size());
  for (const std::string& text : tensor.values<std::string>()) {
    bytes.append(text).append(width - text.size(), '\0');
  }
  return bytes;
}

}  // namespace onnxd
