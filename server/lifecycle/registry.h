// The models that a server offers, kept in step with the store on disk.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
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
class Scheduler;
class Store;
class VersionLoader;
struct LoadedVersion;
struct LockedEntry;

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

  // Loads the first models, and then polls and retries in the background. The status names the
  // models that failed, for --exit-on-error; the others are served all the same.
  absl::Status Start();
  // Does for one model what a poll does. It blocks for as long as loading the model takes.
  void Refresh(std::string_view name);
  // Stops the loads in progress, and any that come later. What is loaded stays.
  void StopLoading();

  // Lookups, which never wait for a load.

  // Version 0 stands for the active version: the pinned one, or else the highest that is ready.
  // NOT_FOUND ("Request for unknown model: ..."), or UNAVAILABLE for a version that is stored but
  // not loaded, and for a model that is loading or will be tried again.
  absl::StatusOr<ModelVersionPtr> Find(std::string_view name, int64_t version = 0) const;
  // The loaded versions of one model or, with no name, of all. Ordered by name and version.
  std::vector<ModelVersionPtr> Loaded(std::string_view name = {}) const;
  // Whether the last load of some model failed.
  bool AnyLoadFailing() const;
  // For --strict-readiness: whether none did, apart from transient failures of models that serve.
  bool AllReady() const;
  // After Find failed: whether the store holds something new for this model, as it does just after
  // an upload to another replica. If so, call Refresh and then Find again. Reads a few folders.
  bool ChangedOnDisk(std::string_view name) const;
  // As Loaded, but with the versions that are not loaded too. Reads the store's folders.
  std::vector<IndexEntry> Index(std::string_view name = {}) const;

  // Apart from BeginUpload and BeginCheck, the rest block for as long as loading a model takes.
  // Keep them off the network's threads.

  // upload_version.cc

  // RESOURCE_EXHAUSTED if too many are in progress, and INVALID_ARGUMENT for a bad name.
  absl::StatusOr<std::unique_ptr<Upload>> BeginUpload(std::string_view name);
  absl::StatusOr<std::unique_ptr<Upload>> BeginCheck();
  // Checks the files. Those from BeginUpload are then, unless rejected, made durable and served
  // before this returns. A rejection is a result, not an error. `control` stops the checking.
  absl::StatusOr<UploadResult> Commit(std::unique_ptr<Upload> upload, RunControl control = {});

  // delete_version.cc

  // Removes a version from the store or, with 0, the whole model. Gives the versions removed.
  absl::StatusOr<std::vector<int64_t>> Delete(std::string_view name, int64_t version = 0);

  // pin_version.cc

  // Makes a version the active one until the next upload or Unpin; 0 is the one before the active
  // one. If it does not load, nothing changes. Both give the version that is now active.
  absl::StatusOr<int64_t> Pin(std::string_view name, int64_t version = 0);
  absl::StatusOr<int64_t> Unpin(std::string_view name);

  // load_unload.cc

  // A bad model gives INVALID_ARGUMENT with its findings, and what was served stays.
  absl::Status Load(std::string_view name, const LoadOverrides& overrides = {});
  absl::Status Unload(std::string_view name);

 private:
  Registry(RegistryOptions options, Repositories repositories, Scheduler& scheduler);

  bool Polls() const;
  // The store that changes to this model go to, if the name and the control mode allow any.
  absl::StatusOr<const Store*> StoreToChange(std::string_view name) const;
  // Catalog::Update, for callers that name a model: NOT_FOUND says that there is none.
  absl::Status UpdateNamed(LockedEntry& model, bool retry = false);
  // Gives `outcome` back. Whoever locks an entry must update it, which also forgets a name that
  // turned out to be no model.
  absl::Status UpdateAfter(LockedEntry& model, absl::Status outcome);
  // Why the model's last load failed, if it did.
  static absl::Status LoadFailure(const LockedEntry& model);
  // "model ... did not load", as UNAVAILABLE if the findings are transient and else with `code`.
  static absl::Status DidNotLoad(std::string_view name, int64_t version,
                                 const std::vector<Finding>& findings, absl::StatusCode code);
  static absl::Status NotInStore(std::string_view name);

  void LoadAtStart(const std::vector<std::string>& names);
  void RunInBackground(const std::stop_token& stop);
  void UpdateUnlessBusy(const std::vector<std::string>& names);
  void RemoveLeftovers();

  // With no store, for files that will not be published, it stages wherever it can.
  absl::StatusOr<std::unique_ptr<Upload>> Stage(std::string_view name, const Store* store);
  absl::StatusOr<UploadResult> Publish(Upload& upload, const Store& store, LoadedVersion loaded,
                                       UploadResult result);
  void ApplyRetention(LockedEntry& model, const Store& store);
  absl::StatusOr<int64_t> ChangePin(
      std::string_view name,
      absl::FunctionRef<absl::StatusOr<int64_t>(const StoredModel&, int64_t active)> choose);

  const RegistryOptions options_;
  const int load_threads_;
  std::atomic<bool> stopping_ = false;
  const std::unique_ptr<const Repositories> repositories_;
  const std::unique_ptr<const VersionLoader> loader_;
  const std::unique_ptr<Catalog> catalog_;
  // Shared with each upload in progress, which may outlive the registry.
  const std::shared_ptr<std::atomic<int64_t>> uploads_ = std::make_shared<std::atomic<int64_t>>(0);
  std::jthread background_;
};

}  // namespace onnxd
