// From the files of one version to a model that can be served. Start-up, polling, uploads and
// checks all take this one path.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "engine/model.h"
#include "server/lifecycle/model_version.h"
#include "server/servables/graph/samples.h"
#include "server/store/layout.h"

namespace onnxd {

struct VersionRequest {
  const ModelFolder& model;
  // If the model has no such version, that is a finding.
  int64_t version = 0;
  // Takes the place of config.pbtxt.
  std::optional<std::string> config_json;
  // Off for files that were hashed a moment ago, as they arrived.
  bool verify = true;
  bool run_samples = false;
  // Off, only the report is wanted, and no model comes back.
  bool serve = true;
};

class VersionLoader {
 public:
  // With no `run`, trial runs happen on the calling thread.
  explicit VersionLoader(LoadOptions options, TrialRunner run = {});

  // Every failure is a finding, and leaves ModelVersion::model null.
  ModelVersion Load(const VersionRequest& request) const;

 private:
  LoadOptions options_;
  TrialRunner run_;
};

// The folder with the config.pbtxt and labels that a version uses: its own, or else its model's.
// Empty if neither has a config.
Path ConfigFolder(const ModelFolder& model, int64_t version);

// What the version's config says, unchecked. The default if it cannot be read.
ServingConfig PeekConfig(const VersionRequest& request);

}  // namespace onnxd
