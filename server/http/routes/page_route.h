#pragma once

#include "server/http/routes/call.h"

namespace onnxd::rest {

// The file of server/http/page that the call names, or with no name the page itself.
absl::StatusOr<HttpResponse> PageFile(Call& call);

}  // namespace onnxd::rest
