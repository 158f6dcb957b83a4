// An upload or a check, from its first byte to the swap.
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/lifecycle/catalog.h"
#include "server/lifecycle/registry.h"
#include "server/lifecycle/version_slot.h"
#include "server/servables/transient_faults.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

// Whether sending the same files again may succeed. A model that lacked memory although little else
// was using any, or whose files alone exceed the budget, is too large for this server.
bool IsWorthRetrying(const std::vector<Finding>& findings, const Upload& upload,
                     int64_t others_memory) {
  if (!AreTransient(findings)) return false;
  return !HasMemoryShortage(findings) ||
         (others_memory > MemoryBudget() / 32 && upload.bytes() < MemoryBudget());
}

// An upload is acknowledged only if its version is serving, or the client is told why it is not.
absl::Status CheckServed(const VersionSet::State& state, UploadResult& result) {
  if (state.loaded.contains(result.version) || state.active > result.version) {
    return absl::OkStatus();
  }
  auto failed = state.failures.find(result.version);
  if (failed == state.failures.end()) failed = state.failures.find(0);
  if (failed != state.failures.end() && (failed->first != 0 || failed->second.retry.transient())) {
    return {failed->second.retry.transient() ? absl::StatusCode::kUnavailable
                                             : absl::StatusCode::kInternal,
            absl::StrFormat("version %d is stored, but then did not load: %s", result.version,
                            ErrorSummary(failed->second.findings))};
  }
  FileFindings(kConfigFile, result.report.findings)
      .Warning(
          "version-not-served",
          absl::StrCat("version ", result.version, " is stored, but version_policy leaves it out"),
          "Add it to the policy, or pin it with `onnxd rollback --to`");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Upload>> Registry::BeginUpload(std::string_view name,
                                                              TrialPlan trial) {
  ASSIGN_OR_RETURN(const Store* store, StoreToChange(name));
  // Publish decides. This only spares the client an upload that would be refused.
  const absl::StatusOr<StoredModel> stored = store->Read(name);
  if (stored.ok() || absl::IsNotFound(stored.status())) {
    const StoredModel model = stored.value_or(StoredModel{});
    RETURN_IF_ERROR(
        CheckMayPublish(name, model.trial, trial, PolicyVersion(model.source, model.pin)));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Upload> upload, Stage(name, store));
  upload->set_trial(trial);
  return upload;
}

absl::StatusOr<std::unique_ptr<Upload>> Registry::BeginTemporaryUpload() {
  return Stage("", nullptr);
}

absl::StatusOr<std::unique_ptr<Upload>> Registry::Stage(std::string_view name, const Store* store) {
  const int64_t most = options_.upload_limits.max_uploads;
  const int64_t running = ++*uploads_;
  std::shared_ptr<void> slot(nullptr, [uploads = uploads_](void*) { --*uploads; });
  if (running > most) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "--max-uploads allows %s or checks at a time; try again soon", Counted(most, "upload")));
  }
  const Store& first = repositories_->stores().front();
  if (store == nullptr && first.CheckWritable().ok()) store = &first;
  std::error_code error;
  const Path parent =
      store != nullptr ? store->layout().root() : std::filesystem::temp_directory_path(error);
  ASSIGN_OR_RETURN(std::unique_ptr<StagingFolder> folder,
                   StagingFolder::Create(error ? "/tmp" : parent));
  return std::make_unique<Upload>(std::string(name), std::move(folder), options_.upload_limits,
                                  std::move(slot));
}

absl::StatusOr<UploadResult> Registry::Commit(
    std::unique_ptr<Upload> upload, RunControl control,
    const std::function<void(const ModelVersion&, const VersionSource&)>& try_out) {
  RETURN_IF_ERROR(upload->Finish());
  const std::string& name = upload->model_name();
  const bool keep = !name.empty();
  const Store* store = nullptr;
  if (keep) {
    ASSIGN_OR_RETURN(store, repositories_->StoreFor(name));
  }
  RETURN_IF_ERROR(WriteManifest(upload->folder().path(), upload->manifest()));
  // The config.pbtxt at the top of the model's folder will apply to this version too.
  const ModelFolder staged{.name = name,
                           .folder = keep ? store->layout().root() / name : Path(),
                           .in_store = keep,
                           .versions = {{1, {.folder = upload->folder().path()}}}};
  // A transport cancels its calls when the server stops, so either flag will do.
  if (control.cancelled == nullptr) control.cancelled = &stopping_;
  // On demand, the load evicts what is in its way.
  const int64_t memory_before = residency_ == nullptr ? MemoryInUse() : 0;
  LoadedVersion loaded = loader_->Load({.model = staged,
                                        .version = 1,
                                        .verify = false,
                                        .run_samples = true,
                                        .serve = keep,
                                        .control = control});
  if (stopping_) return absl::UnavailableError("the server is stopping");
  RETURN_IF_ERROR(control.Check());
  const std::vector<Finding>& findings = loaded.report.findings;
  if (IsWorthRetrying(findings, *upload, std::max(memory_before, MemoryInUse()))) {
    return absl::Status(
        HasMemoryShortage(findings) ? absl::StatusCode::kResourceExhausted
                                    : absl::StatusCode::kUnavailable,
        absl::StrCat("the server cannot load the model just now: ", ErrorSummary(findings)));
  }
  // An ensemble has no graph.
  const auto graph = upload->manifest().find(std::string(kModelFile));
  UploadResult result{.report = loaded.report,
                      .sha256 = graph != upload->manifest().end() ? graph->second : ""};
  if (!keep && try_out) loader_->TryOut(staged, loaded.report, control, try_out);
  if (loaded.servable == nullptr) return result;
  if (try_out) try_out(loaded, staged.versions.at(1));
  RETURN_IF_ERROR(control.Check());
  if (residency_ != nullptr) loaded.servable = DescriptionOf(loaded.servable);
  return Publish(*upload, *store, std::move(loaded), std::move(result));
}

absl::StatusOr<UploadResult> Registry::Publish(Upload& upload, const Store& store,
                                               LoadedVersion loaded, UploadResult result) {
  const std::string& name = upload.model_name();
  LockedEntry model = catalog_->Lock(name);
  // Another replica may have changed which version is active. For a name that is no model, this
  // drops the entry, but then there is no active version, and nothing is published.
  if (upload.trial()) catalog_->Update(model).IgnoreError();
  const absl::StatusOr<Store::Published> published = store.Publish(
      name, upload.folder(), upload.manifest(), upload.trial(), model->served.state()->active);
  if (!published.ok()) return SyncAndReturn(model, published.status());
  result.version = loaded.version = published->version;
  result.unchanged = published->unchanged;
  loaded.files.Move(upload.folder().path(),
                    store.layout().root() / name / absl::StrCat(result.version));
  // To override an initializer, the engine may open the files again by their paths, which changed.
  if (std::ranges::any_of(loaded.report.summary.inputs, &ValueSpec::has_default)) loaded = {};
  model->wanted = true;
  model->set_override({});
  RETURN_IF_ERROR(catalog_->Update(model, {.prepared = std::move(loaded)}));
  RETURN_IF_ERROR(CheckServed(*model->served.state(), result));
  result.trial = model->served.state()->trial_plan;
  ApplyRetention(model, store);
  return result;
}

}  // namespace onnxd
