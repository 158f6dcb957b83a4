// Repositories whose folder is a local copy of files that are kept elsewhere, such as in a bucket.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/graph/run_context.h"
#include "server/metrics/exposition.h"
#include "server/store/layout.h"

namespace onnxd {

class Repositories;

// The functions below know of a mirror for as long as it exists. Make mirrors before the registry,
// and destroy them after it. Implementations are thread-safe.
class Mirror {
 public:
  // The files stay as they are until this is released.
  using Hold = std::shared_ptr<void>;

  Mirror(std::string url, const Path& root);
  virtual ~Mirror();
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;

  const std::string& url() const { return url_; }
  const Path& root() const { return root_; }

  // Brings the copy up to date. Fails if that cannot be done for the model `name`.
  virtual absl::Status Refresh(std::string_view name) = 0;
  // Hashes the files that the version may read, and fetches those that are absent or damaged.
  virtual absl::StatusOr<Hold> Verify(const ModelFolder& model, const VersionSource& version,
                                      const RunControl& control) = 0;
  // Does not wait.
  virtual BucketCounts Counts() const = 0;

 private:
  const std::string url_;
  const Path root_;
};

// The mirror that `path` is in, or null.
Mirror* MirrorOf(const Path& path);

std::vector<BucketCounts> CountsOfMirrors();

// Refreshes every mirror, unless the model is in an ordinary folder.
absl::Status RefreshMirrors(const Repositories& repositories, std::string_view name);

// Mirror::Verify, if the version is in a mirror.
absl::StatusOr<Mirror::Hold> VerifyIfMirrored(const ModelFolder& model, int64_t version,
                                              const RunControl& control);

// Whether `path` is `folder` or lies below it, going by their names.
bool IsWithin(const Path& path, const Path& folder);

}  // namespace onnxd
