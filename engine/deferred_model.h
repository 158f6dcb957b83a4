// For a model whose own graph is seldom run, such as a decoder that is served through Decoder.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/model.h"

namespace onnxd {

struct ImportedModel;

// Like Load, but the model holds no weights until its first run. That run reads the files again, on
// a thread of its own, and fails unless they still hold the bytes that were checked. A model
// of more files than can be kept open is loaded at once. Otherwise `imported` receives the graph
// that was checked, for DecoderFiles::imported.
LoadResult LoadDeferred(const std::string& path, const LoadOptions& options,
                        std::shared_ptr<ImportedModel>& imported);

// The names of the graph's inputs, without reading its weights. Empty if the file is not a model.
std::vector<std::string> InputNames(const std::string& path);

}  // namespace onnxd
