// An ensemble is the one kind of model that has no graph, so the store has to recognize it.
#pragma once

#include "absl/status/statusor.h"
#include "server/store/files.h"

namespace onnxd {

// Whether the folder's config.pbtxt has the word ensemble_scheduling outside a comment. The config
// layer does the parsing. Only an I/O error is an error.
absl::StatusOr<bool> HasEnsembleConfig(const Path& folder);

}  // namespace onnxd
