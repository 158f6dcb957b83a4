#include "server/http/routes/page_route.h"

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"

namespace onnxd::rest {
namespace {

struct EmbeddedFile {
  std::string_view name;
  std::string_view content;
};

constexpr EmbeddedFile kFiles[] = {
#include "page_files.inc"
};

// The page may run only its own scripts, talk only to this server, and not be framed by another.
// It shows the user's own photos and audio as blobs, and the browser parses none of its strings as
// markup.
constexpr std::string_view kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data: blob:; media-src blob:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'";

}  // namespace

absl::StatusOr<HttpResponse> PageFile(Call& call) {
  const std::string_view name = call.name.empty() ? "index.html" : std::string_view(call.name);
  for (const EmbeddedFile& file : kFiles) {
    if (file.name != name) continue;
    return HttpResponse{.content_type = name.ends_with(".js")    ? "text/javascript; charset=utf-8"
                                        : name.ends_with(".css") ? "text/css; charset=utf-8"
                                                                 : "text/html; charset=utf-8",
                        .headers = {{"Content-Security-Policy", std::string(kPolicy)},
                                    {"Cache-Control", "no-cache"}},
                        .body = std::string(file.content)};
  }
  return absl::NotFoundError(absl::StrCat("the page has no file ", Quoted(name)));
}

}  // namespace onnxd::rest
