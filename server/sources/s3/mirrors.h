// Serves s3:// repositories, each from a local folder that is kept equal to its bucket.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace onnxd::s3 {

class BucketMirror;

struct MirrorOptions {
  // Empty stands for TRITON_AWS_MOUNT_DIRECTORY, or else a private folder in the temporary one.
  std::string cache_folder;
  // Zero turns polling off.
  std::chrono::milliseconds poll_interval = std::chrono::seconds(15);
  // Leaves a version's large files in the bucket until it is loaded.
  bool fetch_at_load = false;
  // Start fails if any model's files cannot be fetched.
  bool exit_on_error = false;
};

// Must outlive the registry that serves its folders.
class Mirrors {
 public:
  Mirrors();
  ~Mirrors();

  // If `root` is an s3:// URL, replaces it with its mirror's folder. Sends no request.
  absl::Status Add(std::string& root, const MirrorOptions& options);

  // Fills the folders, and then polls in the background. If a bucket cannot be reached, its cache
  // is served if that is whole. Errors name the URL.
  absl::Status Start();
  // Cancels polls and their downloads, without waiting.
  void Stop();

 private:
  std::vector<std::unique_ptr<BucketMirror>> mirrors_;
  // The endpoint, bucket and prefix of each.
  std::vector<std::string> identities_;
};

}  // namespace onnxd::s3
