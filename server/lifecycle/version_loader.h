// Loads the files of one version into a model that can be served. Start-up, polling, uploads and
// checks all take this one path.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/lifecycle/model_version.h"
#include "server/servables/load_servable.h"
#include "server/store/layout.h"
#include "server/store/used_files.h"

namespace onnxd {

class Catalog;
class MemberLookup;
class Residency;

struct VersionRequest {
  const ModelFolder& model;
  // If the model has no such version, that is a finding.
  int64_t version = 0;
  // Takes the place of config.pbtxt.
  std::optional<std::string> config_json;
  // Whether to verify the files against their manifest. False for an upload, whose files were just
  // hashed on arrival.
  bool verify = true;
  bool run_samples = false;
  // If false, only the report is produced, and no servable.
  bool serve = true;
  // If false, an error in the config ends the load, and errors in the model itself go unreported.
  bool report_everything = true;
  // The statistics of an earlier load of this version, if there was one.
  std::shared_ptr<ModelStats> stats;
  // Cancels the load.
  RunControl control;
  // For Residency::Load. If `weight_bytes` is 0, the size of the files stands for it.
  int64_t weight_bytes = 0;
  std::span<const ModelVersionPtr> held;
  // Whether an ensemble also loads the members that nobody has asked for, or that were unloaded.
  bool brings_members = true;
  // Set within an outer ensemble's load: the nested ensembles that it has tried so far.
  std::set<std::string>* tried_ensembles = nullptr;
  // Both are set when the version is checked as an ensemble's member.
  MemberLookup* members = nullptr;
  MemberInfo* description = nullptr;
};

// The outcome of one load. Every failure is a finding, and leaves the servable null.
struct LoadedVersion : ModelVersion {
  UsedFiles files;
};

class VersionLoader {
 public:
  // With a `config_name`, configs/<config_name>.pbtxt is preferred to config.pbtxt. With a
  // `residency`, which must outlive the loader, each load first waits for room. `catalog`
  // gives the catalog that an ensemble's members come from, and is needed to serve one.
  explicit VersionLoader(ServableOptions options, std::string config_name = {},
                         Residency* residency = nullptr, std::function<Catalog*()> catalog = {});

  // Null unless versions load on demand.
  Residency* residency() const { return residency_; }

  LoadedVersion Load(const VersionRequest& request) const;

  // For version 1 of a model that was only checked: loads it for the time of a call to `use`. Does
  // nothing if it was rejected, has a task, is an ensemble or does not load.
  void TryOut(const ModelFolder& model, const Report& checked, const RunControl& control,
              const std::function<void(const ModelVersion&, const VersionSource&)>& use) const;

  // The policy in the version's config, or the default if that is malformed. Fails only for an I/O
  // error.
  absl::StatusOr<VersionPolicy> ReadPolicy(const VersionRequest& request) const;
  // Null unless the version's config is an ensemble's.
  std::shared_ptr<const EnsembleConfig> ReadEnsemble(const VersionRequest& request) const;

 private:
  LoadedVersion LoadOnce(const VersionRequest& request) const;
  void LoadInto(const VersionRequest& request, LoadedVersion& loaded) const;

  ServableOptions options_;
  std::string config_name_;
  Residency* residency_;
  std::function<Catalog*()> catalog_;
};

// The folder with the config.pbtxt and labels that a version uses: its own, or else its model's.
// Empty if neither has a config.
Path ConfigFolder(const ModelFolder& model, int64_t version);

// Reads the version's config without validating it. Returns the default config if it cannot be
// read.
ServingConfig PeekConfig(const VersionRequest& request);

}  // namespace onnxd
