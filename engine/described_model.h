// For callers that show a model in ONNX's own terms, as the Python package does.
#pragma once

#include "engine/import/description.h"
#include "engine/import/importer.h"
#include "engine/model.h"

namespace onnxd {

// Load or LoadBytes, which also fills `description` unless the model is rejected.
LoadResult LoadDescribed(ImportSource source, const LoadOptions& options,
                         ModelDescription& description);

}  // namespace onnxd
