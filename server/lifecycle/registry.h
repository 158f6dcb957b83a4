// The models that a server offers, kept in step with the store on disk.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model.h"
#include "server/lifecycle/model_version.h"
#include "server/servables/graph/samples.h"
#include "server/store/upload.h"

namespace onnxd {

enum class ControlMode : uint8_t {
  kAuto,      // Loads everything, polls, and allows every change.
  kNone,      // Loads everything once, and refuses every change.
  kExplicit,  // Loads what it is asked to, and does not poll. An upload counts as a load.
  kPoll,      // As kAuto, but refuses Load and Unload, as Triton does.
};

struct RegistryOptions {
  // A store or Triton repository (made if it is missing), a folder of version folders, a folder
  // that holds one .onnx file, or such a file. The last three hold one model and take no uploads.
  std::string root;
  // Names that one model. By default it is named after the file or folder.
  std::string model_name;
  // Models served beside the store's from files elsewhere, such as the demo: the path by the name.
  // A model of the same name in the store takes its place.
  std::map<std::string, std::string> extra_models;

  ControlMode control_mode = ControlMode::kAuto;
  // What kExplicit loads at the start; "*" is everything.
  std::vector<std::string> startup_models;
  // Zero turns polling off.
  std::chrono::milliseconds poll_interval{1000};
  // Above zero, an upload deletes its model's uploaded versions but for this many newest and those
  // that are being served.
  int64_t keep_versions = 0;

  UploadLimits upload_limits;
  LoadOptions load;
};

// Both are optional. They are called from any thread, and must not change the registry.
struct RegistryHooks {
  // By default, Model::Run on the loading thread.
  TrialRunner run;
  // Gives ModelVersion::attachment, just before the version is published.
  std::function<std::shared_ptr<void>(const ModelVersion&)> attach;
};

enum class ModelState : uint8_t { kReady, kLoading, kUnavailable };

// "READY", "LOADING", "UNAVAILABLE".
std::string_view ModelStateName(ModelState state);

struct IndexEntry {
  std::string name;
  // 0 for a model that has no version.
  int64_t version = 0;
  ModelState state = ModelState::kUnavailable;
  // "unloaded", or why the last load failed. A version can be READY beside a failed reload.
  std::string reason;
  // Whether requests that name no version get this one, and whether a rollback says so.
  bool active = false;
  bool pinned = false;
  // Of model.onnx; empty unless the version was uploaded.
  std::string sha256;
  // Of all the version's files.
  int64_t bytes = 0;
  // When they were last written, in seconds since 1970.
  int64_t modified = 0;
  // From the last attempt to load it.
  std::vector<Finding> findings;
};

struct UploadResult {
  // With the verdict kRejected, nothing was stored.
  Report report;
  // 0 if it was rejected, and for a check.
  int64_t version = 0;
  // The active version already had this content.
  bool unchanged = false;
  // Of model.onnx.
  std::string sha256;
};

// The parameters of Triton's load call. They hold until the next Load, Unload or upload of the
// model, and are not stored.
struct LoadOverrides {
  // A ModelConfig as JSON, used in place of config.pbtxt.
  std::optional<std::string> config_json;
  // Contents by "<version>/<file>", used in place of the model's folder.
  std::map<std::string, std::string> files;
};

// Thread-safe. Changes to one model take turns; different models change at the same time. A change
// that the control mode or a read-only store forbids is FAILED_PRECONDITION.
class Registry {
 public:
  // Reads no model yet. Fails for a root that cannot be read, or a store of a newer format.
  static absl::StatusOr<std::unique_ptr<Registry>> Open(RegistryOptions options,
                                                        RegistryHooks hooks = {});
  virtual ~Registry() = default;

  // Loads the first models, and then polls in the background. The status names the models that
  // failed, for --exit-on-error; the others are served all the same.
  virtual absl::Status Start() = 0;

  // These never wait for a load. Version 0 stands for the active version: the pinned one, or else
  // the highest that is ready.

  // NOT_FOUND ("Request for unknown model: ..."), or UNAVAILABLE for a version that is stored but
  // not loaded.
  virtual absl::StatusOr<ModelVersionPtr> Find(std::string_view name,
                                               int64_t version = 0) const = 0;
  // The loaded versions of one model or, with no name, of all. Ordered by name and version.
  virtual std::vector<ModelVersionPtr> Loaded(std::string_view name = {}) const = 0;
  // Whether no model's last load failed, for --strict-readiness.
  virtual bool AllReady() const = 0;
  // After Find failed: whether the store holds something new for this model, as it does just after
  // an upload to another replica. If so, call Refresh and then Find again. Reads a few folders.
  virtual bool HasNews(std::string_view name) const = 0;
  // As Loaded, but with the versions that are not loaded too. Reads the store's folders.
  virtual std::vector<IndexEntry> Index(std::string_view name = {}) const = 0;
  // RESOURCE_EXHAUSTED if too many are in progress, and INVALID_ARGUMENT for a bad name.
  virtual absl::StatusOr<std::unique_ptr<Upload>> BeginUpload(std::string_view name) = 0;
  virtual absl::StatusOr<std::unique_ptr<Upload>> BeginCheck() = 0;

  // The rest block, for as long as loading a model takes. Keep them off the network's threads.

  // Does for one model what a poll does.
  virtual void Refresh(std::string_view name) = 0;
  // Checks the files. Those from BeginUpload are then, unless rejected, made durable and served
  // before this returns. A rejection is a result, not an error.
  virtual absl::StatusOr<UploadResult> Commit(std::unique_ptr<Upload> upload) = 0;
  // Removes a version from the store or, with 0, the whole model. Gives the versions removed.
  virtual absl::StatusOr<std::vector<int64_t>> Delete(std::string_view name,
                                                      int64_t version = 0) = 0;
  // Makes a version the active one until the next upload or Unpin; 0 is the one before the active
  // one. If it does not load, nothing changes. Both give the version that is now active.
  virtual absl::StatusOr<int64_t> Pin(std::string_view name, int64_t version = 0) = 0;
  virtual absl::StatusOr<int64_t> Unpin(std::string_view name) = 0;
  // A model that fails to load gives INVALID_ARGUMENT with its findings, and what was served stays.
  virtual absl::Status Load(std::string_view name, const LoadOverrides& overrides = {}) = 0;
  virtual absl::Status Unload(std::string_view name) = 0;
};

}  // namespace onnxd
