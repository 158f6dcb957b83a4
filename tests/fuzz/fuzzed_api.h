// The server behind the fuzzers of both protocols.
#pragma once

#include "server/api/api.h"

namespace onnxd::fuzz {

inline constexpr int64_t kMaxRequestBytes = 1 << 20;

// Serves a copy of the repository that the variable ONNXD_FUZZ_MODELS names.
Api& FuzzedApi();

// Undoes what admin calls have done, so that no input depends on those before it.
void RestoreModels();

}  // namespace onnxd::fuzz
