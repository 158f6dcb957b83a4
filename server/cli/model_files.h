// Which files make up the model that a user names.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/store/files.h"

namespace onnxd {

// Maps a file's path within the upload to its local path.
using ModelFiles = std::map<std::string, Path>;

// Collects the files to upload. For a model file, that includes its external data. For a model's
// folder, or the newest version in it, it also includes config.pbtxt, the label files that it
// names, and every test_data_set_N.
absl::StatusOr<ModelFiles> CollectModelFiles(const Path& path);

absl::Status NoSuchFile(const Path& path);

// Whether the folder holds other models, or versions, rather than one model file.
bool IsRepository(const Path& path);

// A name for the model at `path`: that of its file or, for a model.onnx, of its folder.
std::string DefaultModelName(const Path& path);

}  // namespace onnxd
