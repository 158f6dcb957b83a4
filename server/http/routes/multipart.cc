#include "server/http/routes/multipart.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"

namespace onnxd {
namespace {

constexpr size_t kMaxPartHeaders = 16 << 10;

// The value of `key` in a header such as `form-data; name="a"; filename="b"`.
std::string_view HeaderParameter(std::string_view header, std::string_view key) {
  while (true) {
    const size_t start = header.find(';');
    const size_t equals = header.find('=', start);
    if (equals == std::string_view::npos) return {};
    const std::string_view name = header.substr(start + 1, equals - start - 1);
    header.remove_prefix(equals + 1);
    const bool quoted = absl::ConsumePrefix(&header, "\"");
    const std::string_view value = header.substr(0, header.find(quoted ? '"' : ';'));
    if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(name), key)) return value;
    header.remove_prefix(value.size());
  }
}

}  // namespace

std::string MultipartReader::BoundaryOf(std::string_view content_type) {
  if (!absl::StartsWithIgnoreCase(content_type, "multipart/form-data")) return {};
  return std::string(HeaderParameter(content_type, "boundary"));
}

MultipartReader::MultipartReader(std::string_view boundary, Upload& upload)
    : delimiter_(absl::StrCat("\r\n--", boundary)), upload_(upload) {}

absl::Status MultipartReader::Append(std::string_view piece) {
  pending_ += piece;
  std::string_view rest = pending_;
  for (Place before = Place::kEnd; place_ != before && place_ != Place::kEnd;) {
    before = place_;
    RETURN_IF_ERROR(place_ == Place::kHeaders ? ReadHeaders(rest) : ReadContent(rest));
  }
  pending_.erase(0, pending_.size() - (place_ == Place::kEnd ? 0 : rest.size()));
  return absl::OkStatus();
}

absl::Status MultipartReader::ReadContent(std::string_view& rest) {
  const size_t found = rest.find(delimiter_);
  // The tail may be the start of a delimiter.
  const size_t size = std::min(found, rest.size() - std::min(rest.size(), delimiter_.size() - 1));
  if (place_ == Place::kContent) RETURN_IF_ERROR(upload_.Append(rest.substr(0, size)));
  rest.remove_prefix(size);
  if (found == std::string_view::npos) return absl::OkStatus();
  rest.remove_prefix(delimiter_.size());
  place_ = Place::kHeaders;
  return absl::OkStatus();
}

absl::Status MultipartReader::ReadHeaders(std::string_view& rest) {
  if (rest.starts_with("--")) {
    place_ = Place::kEnd;
    return absl::OkStatus();
  }
  constexpr std::string_view kEnd = "\r\n\r\n";
  const size_t end = rest.find(kEnd);
  if (end == std::string_view::npos) {
    if (rest.size() <= kMaxPartHeaders) return absl::OkStatus();
    return Invalid("the headers of a multipart part are over %d bytes", kMaxPartHeaders);
  }
  std::string_view path;
  for (const std::string_view line : absl::StrSplit(rest.substr(0, end), "\r\n")) {
    if (!absl::StartsWithIgnoreCase(line, "Content-Disposition:")) continue;
    path = HeaderParameter(line, "filename");
    if (path.empty()) path = HeaderParameter(line, "name");
  }
  rest.remove_prefix(end + kEnd.size());
  place_ = Place::kContent;
  return upload_.BeginFile(path);
}

absl::Status MultipartReader::Finish() const {
  if (place_ == Place::kEnd) return absl::OkStatus();
  return Invalid("the multipart body ends before its closing boundary");
}

}  // namespace onnxd
