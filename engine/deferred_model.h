// For a model whose own graph is seldom run, such as a decoder that is served through Decoder.
#pragma once

#include <string>
#include <vector>

#include "engine/model.h"

namespace onnxd {

// Like Load, but the model holds no weights until its first run. That run reads the files again, on
// a thread of its own, and fails unless they still hold the bytes that were checked. A model
// of more files than can be kept open is loaded at once.
LoadResult LoadDeferred(const std::string& path, const LoadOptions& options = {});

// The names of the graph's inputs, without reading its weights. Empty if the file is not a model.
std::vector<std::string> InputNames(const std::string& path);

}  // namespace onnxd
