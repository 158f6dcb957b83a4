// The routes of the Open Inference Protocol, and of Triton's extensions to it.
#pragma once

#include "server/http/routes/call.h"

namespace onnxd::rest {

absl::StatusOr<HttpResponse> Live(Call& call);
absl::StatusOr<HttpResponse> Ready(Call& call);
absl::StatusOr<HttpResponse> Metrics(Call& call);
absl::StatusOr<HttpResponse> ServerMetadata(Call& call);
absl::StatusOr<HttpResponse> ModelReady(Call& call);
absl::StatusOr<HttpResponse> ModelMetadata(Call& call);
absl::StatusOr<HttpResponse> ModelConfig(Call& call);
absl::StatusOr<HttpResponse> ModelStatistics(Call& call);
absl::StatusOr<HttpResponse> RepositoryIndex(Call& call);
void Infer(Call& call, const Respond& respond);

// The handlers below block.
absl::StatusOr<HttpResponse> Load(Call& call);
absl::StatusOr<HttpResponse> Unload(Call& call);

}  // namespace onnxd::rest
