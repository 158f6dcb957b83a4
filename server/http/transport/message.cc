#include "server/http/transport/message.h"

#include "absl/strings/match.h"
#include "server/common/json_writer.h"

namespace onnxd {
namespace {

int HttpStatusOf(absl::StatusCode code) {
  using enum absl::StatusCode;
  switch (code) {
    case kInvalidArgument:
    case kOutOfRange:
    case kCancelled:
      return 400;
    case kUnauthenticated:
      return 401;
    case kPermissionDenied:
      return 403;
    case kNotFound:
      return 404;
    case kFailedPrecondition:
    case kAlreadyExists:
      return 409;
    case kUnimplemented:
      return 501;
    case kUnavailable:
    case kResourceExhausted:
      return 503;
    case kDeadlineExceeded:
      return 504;
    default:
      return 500;
  }
}

}  // namespace

std::string_view HttpRequest::Header(std::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (absl::EqualsIgnoreCase(key, name)) return value;
  }
  return {};
}

HttpResponse ErrorResponse(const absl::Status& status, int http_status) {
  HttpResponse response{
      .status = http_status != 0 ? http_status : HttpStatusOf(status.code()),
      .body = JsonWriter().BeginObject().Key("error").String(status.message()).EndObject().Take(),
      .error = status};
  if (response.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

}  // namespace onnxd
