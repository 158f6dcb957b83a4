// The record of an uploaded version's files, in the format of sha256sum.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/graph/finding.h"
#include "engine/graph/run_context.h"
#include "server/store/files.h"

struct evp_md_ctx_st;

namespace onnxd {

class UsedFiles;

// The name under which a model's main file is sent and stored.
inline constexpr std::string_view kModelFile = "model.onnx";
inline constexpr std::string_view kConfigFile = "config.pbtxt";
inline constexpr std::string_view kManifestFile = ".onnxd-sha256";
inline constexpr std::string_view kSamplePrefix = "test_data_set_";

// The SHA-256 of each file, in hex, by its path.
using Manifest = std::map<std::string, std::string>;

class Sha256 {
 public:
  Sha256();

  void Add(std::string_view bytes);
  // Finalizes the hash, and returns it in hex.
  std::string Hex();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

absl::Status WriteManifest(const Path& folder, const Manifest& manifest);

// NOT_FOUND for a version that was not uploaded but copied into place.
absl::StatusOr<Manifest> ReadManifest(const Path& folder);

// Returns one error for each file that does not match the folder's manifest. Reads every file,
// unless `control` cancels it, and adds each to `used`.
std::vector<Finding> FindDamage(const Path& folder, const RunControl& control = {},
                                UsedFiles* used = nullptr);

}  // namespace onnxd
