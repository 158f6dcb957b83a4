// The folder that a pull fills. Its .onnxd-pull/ holds unfinished downloads and the list of the
// files that pulls wrote, so that no other file is ever replaced or removed.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/sources/hub.h"
#include "server/store/files.h"

namespace onnxd {

class PullFolder {
 public:
  // Creates the folder if need be, and locks it. It must be empty, or have been filled by a pull.
  static absl::StatusOr<PullFolder> Open(const Path& path);

  const Path& path() const { return path_; }
  // The files of this pull so far.
  const std::set<std::string>& files() const { return current_; }

  // Does nothing if the folder has the file already. `name` is a clean relative path.
  absl::Status Download(const std::string& name, const Hub& hub, const HubFile& file,
                        absl::FunctionRef<void(int64_t)> progress);
  absl::Status Write(const std::string& name, std::string_view content);

  // Removes what earlier pulls wrote and this one has not, such as another variant of the graph.
  absl::Status Finish();

 private:
  // Records that pulls own the file, before it is written.
  absl::Status Claim(const std::string& name);
  absl::Status SaveList() const;

  Path path_;
  Path records_;
  File lock_;
  std::set<std::string> owned_;
  std::set<std::string> current_;
};

}  // namespace onnxd
