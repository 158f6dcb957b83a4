// onnxd's own routes: the REST form of the Admin service.
#pragma once

#include "server/http/routes/call.h"

namespace onnxd::rest {

// The body goes to disk as it arrives: one model file, or several files as multipart/form-data.
Admission UploadModel(Call call);
Admission CheckModel(Call call);

absl::StatusOr<HttpResponse> ListModels(Call& call);

// These block.
absl::StatusOr<HttpResponse> DeleteModel(Call& call);
absl::StatusOr<HttpResponse> RollbackModel(Call& call);

}  // namespace onnxd::rest
