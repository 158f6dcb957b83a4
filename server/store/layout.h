// Where the models are: in the layouts of Triton, OpenVINO Model Server and KServe. Only reads.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/graph/finding.h"
#include "server/store/files.h"

namespace onnxd {

struct VersionSource {
  Path folder;
  // Set for a file that is in no version folder. Its neighbours are then not part of the version.
  Path loose_file;
};

struct ModelFolder {
  std::string name;
  // Holds the config.pbtxt and labels of the versions that have none of their own. May be empty.
  Path folder;
  // Whether that folder is <root>/<name>, the only place that the store changes.
  bool in_store = false;
  std::map<int64_t, VersionSource> versions;
};

// The version whose config states the policy: the pinned one, or else the highest. 0 if none.
int64_t LeadingVersion(const ModelFolder& model, int64_t pin);

// A model made of the version folders in `folder` or, if there are none, of its one .onnx file as
// version 1. NOT_FOUND if nothing in it looks like a model.
absl::StatusOr<ModelFolder> ReadModelFolder(std::string_view name, const Path& folder);

// The model in the file or folder at `path`, likewise.
absl::StatusOr<ModelFolder> ReadModelAt(std::string_view name, const Path& path);

class StoreLayout {
 public:
  // `model_name` is for a root that holds one model under no name of its own; it may be empty.
  StoreLayout(const Path& root, std::string model_name);

  const Path& root() const { return root_; }

  // Whether the root is itself one model: a file, or a folder of version folders.
  bool IsOneModel() const;
  // What that model is called.
  std::string NameOfRoot() const;

  // The names that may be models, sorted. Locate tells.
  absl::StatusOr<std::vector<std::string>> Names() const;
  absl::StatusOr<ModelFolder> Locate(std::string_view name) const;

  // Warnings about files at the top that other servers read and onnxd does not.
  std::vector<Finding> IgnoredFiles() const;

 private:
  std::map<std::string, Path> LooseFiles() const;

  Path root_;
  std::string model_name_;
};

// The .onnx file of a version. `preferred` is the config's default_model_filename, or empty.
absl::StatusOr<Path> FindModelFile(const VersionSource& source, std::string_view preferred);

// Tells whether files changed, without reading them.
struct Stamp {
  uint64_t hash = 0;
  int64_t bytes = 0;
  int64_t modified = 0;

  bool operator==(const Stamp&) const = default;
};

Stamp StampOf(const VersionSource& source);
// Also covers the config and labels at the top of the model's folder.
Stamp StampOf(const ModelFolder& model, int64_t version);

}  // namespace onnxd
