#pragma once

#include "server/http/routes/call.h"

namespace onnxd::rest {

// Serves the file in server/http/page that the call names, or the web page itself if the name is
// empty.
absl::StatusOr<HttpResponse> PageFile(Call& call);

}  // namespace onnxd::rest
