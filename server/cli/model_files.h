// Which files make up the model that a user names.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "engine/base/precision.h"
#include "server/config/setting_changes.h"
#include "server/store/files.h"

namespace onnxd {

struct ModelFile {
  Path path;
  // What is sent if there is no path.
  std::string content;
};

// By their paths within the upload.
using ModelFiles = std::map<std::string, ModelFile>;

// Collects the files to upload: the graph as model.onnx, the rest of its set, external
// data and task files,
// with `changes` made to onnxd.json. For a model's folder, or the newest version in it, that also
// includes config.pbtxt, the label files that it names, and every test_data_set_N.
absl::StatusOr<ModelFiles> CollectModelFiles(const Path& path, const SettingChanges& changes = {});

struct LocalGraph {
  Path file;
  // Where its test_data_set_N would be. Empty if the user named a file.
  Path samples_folder;
  // From onnxd.json.
  std::optional<Precision> precision;
};

// `path` itself if it is a file, or else the graph of that model's folder.
absl::StatusOr<LocalGraph> GraphAt(const Path& path);

// If `path` is a folder with more graphs than the one that is taken unasked, tells standard error.
void MentionOtherGraphs(const Path& path);

absl::Status NoSuchFile(const Path& path);

// Whether the folder holds other models, or versions, rather than one model.
bool IsRepository(const Path& path);

// A name for the model at `path`: that of its file or, for a model.onnx, of its folder. In the
// Hugging Face cache it is that of the repository.
std::string DefaultModelName(const Path& path);

}  // namespace onnxd
