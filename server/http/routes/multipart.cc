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
constexpr std::string_view kHeadersEnd = "\r\n\r\n";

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

std::string_view DispositionParameter(std::string_view headers, std::string_view key) {
  for (const std::string_view line : absl::StrSplit(headers, "\r\n")) {
    if (absl::StartsWithIgnoreCase(line, "Content-Disposition:")) return HeaderParameter(line, key);
  }
  return {};
}

absl::Status NotClosed() { return Invalid("the multipart body ends before its closing boundary"); }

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
  const size_t end = rest.find(kHeadersEnd);
  if (end == std::string_view::npos) {
    if (rest.size() <= kMaxPartHeaders) return absl::OkStatus();
    return Invalid("the headers of a multipart part are over %d bytes", kMaxPartHeaders);
  }
  std::string_view path = DispositionParameter(rest.substr(0, end), "filename");
  if (path.empty()) path = DispositionParameter(rest.substr(0, end), "name");
  rest.remove_prefix(end + kHeadersEnd.size());
  place_ = Place::kContent;
  return upload_.BeginFile(path);
}

absl::Status MultipartReader::Finish() const {
  return place_ == Place::kEnd ? absl::OkStatus() : NotClosed();
}

absl::StatusOr<std::vector<FormField>> SplitForm(std::string_view content_type,
                                                 std::string_view body) {
  constexpr size_t kMaxFields = 100;
  // RFC 2046 allows 70.
  constexpr size_t kMaxBoundary = 200;
  const std::string boundary = MultipartReader::BoundaryOf(content_type);
  if (boundary.empty() || boundary.size() > kMaxBoundary)
    return Invalid("expected a body of the type multipart/form-data, with a boundary");
  const std::string delimiter = absl::StrCat("\r\n--", boundary);
  // Gives what comes before the next delimiter, and moves past both.
  const auto take = [&]() -> absl::StatusOr<std::string_view> {
    const std::string_view part = body.substr(0, body.find(delimiter));
    if (part.size() == body.size()) return NotClosed();
    body.remove_prefix(part.size() + delimiter.size());
    return part;
  };
  if (!absl::ConsumePrefix(&body, delimiter.substr(2))) RETURN_IF_ERROR(take().status());
  std::vector<FormField> fields;
  while (!body.starts_with("--")) {
    if (fields.size() == kMaxFields) return Invalid("the form has over %d fields", kMaxFields);
    ASSIGN_OR_RETURN(const std::string_view part, take());
    const size_t end = part.substr(0, kMaxPartHeaders).find(kHeadersEnd);
    if (end == std::string_view::npos) return Invalid("the headers of a multipart part do not end");
    fields.push_back(
        {DispositionParameter(part.substr(0, end), "name"), part.substr(end + kHeadersEnd.size())});
  }
  return fields;
}

}  // namespace onnxd
