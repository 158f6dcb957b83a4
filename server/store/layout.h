// Where the models are: in the layouts of Triton, OpenVINO Model Server and KServe. Only reads.
//
// NOT_FOUND always means that something is not there. An I/O error has another code.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/graph/finding.h"
#include "server/store/files.h"

namespace onnxd {

class RootLister;
class UsedFiles;
struct RootListing;

struct VersionSource {
  Path folder;
  // Set for a file that is in no version folder. Its neighbours are then not part of the version.
  // WholeFolder in graph_choice.h sets it to `folder`.
  Path loose_file;

  bool operator==(const VersionSource&) const = default;
};

struct ModelFolder {
  std::string name;
  // Holds the config.pbtxt and labels of the versions that have none of their own. The path may be
  // empty.
  Path folder;
  // Whether that folder is <root>/<name>, the only place that the store changes.
  bool in_store = false;
  // Includes versions whose stat failed, so that an I/O error is not mistaken for a deletion.
  std::map<int64_t, VersionSource> versions;
  // Folders whose names are digits but no version number, such as "0" and "007".
  std::vector<std::string> misnumbered;
};

// The version whose config states the policy: the pinned one, or else the highest. 0 if none.
int64_t PolicyVersion(const ModelFolder& model, int64_t pin);

// A model made of the version folders in `folder` or, if there are none, of the graph that
// graph_choice.h chooses, as version 1. NOT_FOUND if nothing in it looks like a model.
absl::StatusOr<ModelFolder> ReadModelFolder(std::string_view name, const Path& folder);

// The model in the file or folder at `path`, likewise.
absl::StatusOr<ModelFolder> ReadModelAt(std::string_view name, const Path& path);

// One repository. Thread-safe.
class StoreLayout {
 public:
  // `model_name` names the model when the root is itself a single model. It may be empty.
  StoreLayout(const Path& root, std::string model_name);

  const Path& root() const { return root_; }

  // Whether the root is itself one model: a file, or a folder of version folders.
  absl::StatusOr<bool> IsOneModel() const;
  // What that model is called.
  std::string NameOfRoot() const;

  // The names that may be models, sorted. Locate says whether each is one.
  absl::StatusOr<std::vector<std::string>> Names() const;
  absl::StatusOr<ModelFolder> Locate(std::string_view name) const;

  // Warnings about files at the top that other servers read and onnxd does not.
  std::vector<Finding> IgnoredFiles() const;

 private:
  // Whether the root's only .onnx file goes by NameOfRoot, and not by its own name.
  bool SoleFileUsesRootName(const RootListing& listing) const;
  absl::StatusOr<ModelFolder> LocateLooseFile(std::string_view name,
                                              const RootListing& listing) const;

  Path root_;
  std::string model_name_;
  std::shared_ptr<RootLister> lister_;
};

// The .onnx file of a version. `preferred` is the config's default_model_filename, or empty.
// Records in `used` the chosen file, and the absent paths whose creation would change the choice.
absl::StatusOr<Path> FindModelFile(const VersionSource& source, std::string_view preferred,
                                   UsedFiles* used = nullptr);

struct VersionSize {
  int64_t bytes = 0;
  // When a file was last written, in seconds since 1970.
  int64_t modified = 0;
};

// The total size and latest modification time, for the model index. Skips files whose stat fails.
VersionSize SizeOf(const VersionSource& source);

}  // namespace onnxd
