// The routes of Triton's extensions for trace settings, log settings and shared memory.
#pragma once

#include "server/http/routes/call.h"

namespace onnxd::rest {

// Both read the settings, after making the changes that the body has.
absl::StatusOr<HttpResponse> TraceSettingsRoute(Call& call);
absl::StatusOr<HttpResponse> LogSettingsRoute(Call& call);

absl::StatusOr<HttpResponse> SharedMemoryStatus(Call& call);
absl::StatusOr<HttpResponse> RegisterSharedMemory(Call& call);
absl::StatusOr<HttpResponse> UnregisterSharedMemory(Call& call);
absl::StatusOr<HttpResponse> UnregisterAllCudaMemory(Call& call);

}  // namespace onnxd::rest
