// The models that a server offers, kept in sync with the store on disk.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/lifecycle/model_index.h"
#include "server/lifecycle/model_version.h"
#include "server/lifecycle/registry_options.h"
#include "server/store/upload.h"

namespace onnxd {

class Catalog;
class Repositories;
class Residency;
class Scheduler;
class Shadows;
class Store;
class VersionLoader;
struct LoadedVersion;
struct LockedEntry;
struct VersionSource;

struct UploadResult {
  // If the verdict is kRejected, no version was stored.
  Report report;
  // 0 if the upload was rejected, and for a check.
  int64_t version = 0;
  // The active version already had this content.
  bool unchanged = false;
  // The hash of model.onnx.
  std::string sha256;
  // The trial that the version is in.
  TrialPlan trial;
};

// The parameters of Triton's load call. They hold until the next Load, Unload or upload of the
// model, and are not stored.
struct LoadOverrides {
  // A ModelConfig as JSON, used in place of config.pbtxt.
  std::optional<std::string> config_json;
  // File contents keyed by "<version>/<file>", used in place of the model's folder.
  std::map<std::string, std::string> files;
};

// Thread-safe. Changes to one model are serialized; different models change at the same time. A
// change that the control mode or a read-only store forbids is FAILED_PRECONDITION. One that fails
// for an I/O error, or for memory that is in use, is UNAVAILABLE or RESOURCE_EXHAUSTED.
//
// Each kind of change has a source file of its own, named below.
class Registry {
 public:
  // Reads no model yet. Fails for a root that cannot be read, or a store of a newer format. The
  // scheduler must outlive the registry.
  static absl::StatusOr<std::unique_ptr<Registry>> Open(RegistryOptions options,
                                                        Scheduler& scheduler);
  ~Registry();

  // polling.cc

  // Loads the startup models, and then polls and retries in the background. The status names the
  // models that failed, for --exit-on-error; the others are served all the same.
  absl::Status Start();
  // Polls one model now. Blocks for as long as loading the model takes.
  void Refresh(std::string_view name);
  // Cancels the loads in progress and all later ones. Loaded models stay loaded.
  void StopLoading();

  // Lookups, which never wait for a load. In on-demand mode they give stand-ins, for the versions
  // that are in memory and for those that could be: see ModelVersion::slot.

  // Version 0 stands for the active version: the pinned one, or else the highest that is ready.
  // NOT_FOUND ("Request for unknown model: ..."), or UNAVAILABLE for a version that is stored but
  // not loaded, and for a model that is loading or will be tried again.
  absl::StatusOr<ModelVersionPtr> Find(std::string_view name, int64_t version = 0) const;
  // The loaded versions of one model or, with no name, of all. Ordered by name and version.
  std::vector<ModelVersionPtr> Loaded(std::string_view name = {}) const;
  // Whether the last load of some model failed.
  bool AnyLoadFailing() const;
  // For --strict-readiness: true if no model's last load failed, ignoring transient failures of
  // models that still serve a version.
  bool AllReady() const;
  // After Find failed: whether the store holds something new for this model, as it does just after
  // an upload to another replica. If so, call Refresh and then Find again. Reads a few folders.
  bool ChangedOnDisk(std::string_view name) const;
  // Like Loaded, but includes versions that are not loaded. Reads the store's folders.
  std::vector<IndexEntry> Index(std::string_view name = {}) const;
  // Where a version's files are stored. Reads the store's folders.
  absl::StatusOr<VersionSource> SourceOf(std::string_view name, int64_t version) const;

  // Apart from BeginUpload and BeginTemporaryUpload, the methods below block for as long as loading
  // a model takes. Keep them off the network's threads.

  // load_on_demand.cc

  // The version that `found` stands in for, loaded if need be. `held` are versions that the caller
  // keeps meanwhile, so that the load does not wait for their memory. The result is null if the
  // model has changed or the version did not load: Find then gives its successor, or the error.
  absl::StatusOr<ModelVersionPtr> Use(const ModelVersion& found,
                                      std::span<const ModelVersionPtr> held = {});

  // upload_version.cc

  // RESOURCE_EXHAUSTED if too many are in progress, and INVALID_ARGUMENT for a bad name.
  absl::StatusOr<std::unique_ptr<Upload>> BeginUpload(std::string_view name, TrialPlan trial = {});
  absl::StatusOr<std::unique_ptr<Upload>> BeginTemporaryUpload();
  // Checks the uploaded files. If they came from BeginUpload and pass, they are stored durably and
  // served before this returns. A rejection is a result, not an error. `control` stops the
  // checking. `try_out` may run the model before it is published. For a check it is as for
  // VersionLoader::TryOut.
  absl::StatusOr<UploadResult> Commit(
      std::unique_ptr<Upload> upload, RunControl control = {},
      const std::function<void(const ModelVersion&, const VersionSource&)>& try_out = nullptr);

  // delete_version.cc

  // Removes a version from the store or, if `version` is 0, the whole model. Returns the versions
  // removed.
  absl::StatusOr<std::vector<int64_t>> Delete(std::string_view name, int64_t version = 0);

  // pin_version.cc

  // Makes a version active until the next upload or Unpin; 0 means the version before the active
  // one. If the version fails to load, nothing changes. Pin and Unpin return the version that is
  // now active. Both end a trial, and during one 0 means the active version.
  absl::StatusOr<int64_t> Pin(std::string_view name, int64_t version = 0);
  absl::StatusOr<int64_t> Unpin(std::string_view name);
  // Makes the canary or shadow the active version, and returns it.
  absl::StatusOr<int64_t> Promote(std::string_view name);

  // load_unload.cc

  // An invalid model returns INVALID_ARGUMENT with its findings, and the versions already loaded
  // keep serving.
  absl::Status Load(std::string_view name, const LoadOverrides& overrides = {});
  // With `dependents`, also unloads the members that only this ensemble had loaded.
  absl::Status Unload(std::string_view name, bool dependents = false);

 private:
  Registry(RegistryOptions options, Repositories repositories, Scheduler& scheduler);

  bool Polls() const;
  // The store that receives changes to this model. Fails if the name or the control mode allows no
  // changes.
  absl::StatusOr<const Store*> StoreToChange(std::string_view name) const;
  // Catalog::Update for callers that name a model. Returns NOT_FOUND if there is no such model.
  absl::Status SyncOrNotFound(LockedEntry& model, bool retry = false);
  // Updates the entry, and returns `outcome` unchanged. Whoever locks an entry must update it,
  // because that also drops the entry of a name that is not a model.
  absl::Status SyncAndReturn(LockedEntry& model, absl::Status outcome);
  // Why the model's last load failed, if it did.
  static absl::Status LastLoadStatus(const LockedEntry& model);
  // "model ... did not load", as UNAVAILABLE if the findings are transient and else with `code`.
  static absl::Status MakeLoadError(std::string_view name, int64_t version,
                                    const std::vector<Finding>& findings, absl::StatusCode code);
  static absl::Status NotInStore(std::string_view name);

  void LoadAtStart(const std::vector<std::string>& names);
  void RunInBackground(const std::stop_token& stop);
  void UpdateUnlessBusy(const std::vector<std::string>& names);
  void RemoveLeftovers();

  // Starts an upload in a staging folder. If `store` is null (the files will not be published), the
  // folder goes in the first store if that is writable, or else in the temporary directory.
  absl::StatusOr<std::unique_ptr<Upload>> Stage(std::string_view name, const Store* store);
  absl::StatusOr<UploadResult> Publish(Upload& upload, const Store& store, LoadedVersion loaded,
                                       UploadResult result);
  void ApplyRetention(LockedEntry& model, const Store& store);
  absl::StatusOr<int64_t> ChangePin(
      std::string_view name,
      absl::FunctionRef<absl::StatusOr<int64_t>(const StoredModel&, int64_t active)> choose,
      bool promote = false);

  const RegistryOptions options_;
  const int load_threads_;
  std::atomic<bool> stopping_ = false;
  const std::unique_ptr<const Repositories> repositories_;
  // Null unless versions load on demand.
  const std::shared_ptr<Residency> residency_;
  const std::unique_ptr<const VersionLoader> loader_;
  const std::shared_ptr<Shadows> shadows_;
  const std::unique_ptr<Catalog> catalog_;
  // Counts the uploads in progress. Shared with each of them, since an upload may outlive the
  // registry.
  const std::shared_ptr<std::atomic<int64_t>> uploads_ = std::make_shared<std::atomic<int64_t>>(0);
  std::jthread background_;
};

}  // namespace onnxd
