// onnxd's own routes: the REST form of the Admin service.
#pragma once

#include "server/http/routes/call.h"

namespace onnxd::rest {

// Handles an upload or a check. The body goes to disk as it arrives: one model file, or several
// files as multipart/form-data.
Admission ReceiveModel(Call call);

// A request that the model accepts, and snippets that send it. Blocks.
absl::StatusOr<HttpResponse> ModelExample(Call& call);

// Handles any other admin verb: builds its request from the path and the body, and returns its
// response as JSON. Blocks.
absl::StatusOr<HttpResponse> CallAdminVerb(Call& call);

}  // namespace onnxd::rest
