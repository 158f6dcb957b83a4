#include "server/lifecycle/registry.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <thread>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/lifecycle/catalog.h"
#include "server/lifecycle/repository_check.h"
#include "server/store/findings.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

constexpr auto kLeftoverInterval = std::chrono::minutes(1);

absl::Status LoadFailure(const Catalog::Entry& entry) {
  const auto state = entry.served.state();
  if (state->failures.empty()) return absl::OkStatus();
  const auto& [version, failure] = *state->failures.rbegin();
  return Invalid("model %s%s did not load: %s", Quoted(entry.name),
                 version == 0 ? "" : absl::StrCat(" version ", version),
                 ErrorSummary(failure.findings));
}

// Such a model goes back to its file when a request overrides an initializer.
bool NeedsItsPath(const Model& model) {
  return std::ranges::any_of(model.inputs(), &ValueSpec::has_default);
}

class DiskRegistry final : public Registry {
 public:
  DiskRegistry(RegistryOptions options, RegistryHooks hooks)
      : options_(std::move(options)),
        hooks_(std::move(hooks)),
        store_(StoreLayout(options_.root, options_.model_name)),
        loader_(options_.load, hooks_.run),
        catalog_(options_, store_, loader_, hooks_) {}

  absl::Status OpenStore() {
    if (!options_.model_name.empty()) RETURN_IF_ERROR(CheckModelName(options_.model_name));
    const Path& root = store_.layout().root();
    const std::string place = absl::StrCat("model repository ", Quoted(root.native()));
    if (!IsFile(root) && !IsFolder(root)) {
      if (root.extension() == ".onnx") return At(place, absl::NotFoundError("no such file"));
      std::error_code error;
      std::filesystem::create_directories(root, error);
      if (error) return At(place, Invalid("cannot create it: %s", error.message()));
    }
    RETURN_IF_ERROR(At(place, store_.layout().Names().status()));
    return At(place, store_.CheckFormat());
  }

  absl::Status Start() override {
    for (const Finding& finding : store_.layout().IgnoredFiles()) {
      spdlog::warn("{}", finding.ToString());
    }
    CleanUp();
    std::vector<std::string> names = catalog_.Names();
    const std::vector<std::string>& asked = options_.startup_models;
    const bool all = !Is(ControlMode::kExplicit) || std::ranges::count(asked, "*") > 0;
    for (const std::string& name : asked) {
      if (!all && std::ranges::count(names, name) == 0) names.push_back(name);
    }
    std::vector<std::string> failures;
    for (const std::string& name : names) {
      const bool named = std::ranges::count(asked, name) > 0;
      Catalog::Turn turn = catalog_.TakeTurn(name);
      if (all || named || options_.extra_models.contains(name)) turn->wanted = true;
      absl::Status status = catalog_.Update(turn);
      if (named && absl::IsNotFound(status)) {
        spdlog::error("--load-model names {}, which is not in the repository", Quoted(name));
        failures.push_back(absl::StrCat("there is no model ", Quoted(name)));
      }
      status = LoadFailure(*turn.entry);
      if (!status.ok()) failures.emplace_back(status.message());
    }
    if (Polls()) poller_ = std::jthread([this](const std::stop_token& stop) { Poll(stop); });
    return failures.empty() ? absl::OkStatus() : Invalid("%s", absl::StrJoin(failures, "; "));
  }

  absl::StatusOr<ModelVersionPtr> Find(std::string_view name, int64_t version) const override {
    return catalog_.Find(name, version);
  }
  std::vector<ModelVersionPtr> Loaded(std::string_view name) const override {
    return catalog_.Loaded(name);
  }
  bool AllReady() const override { return catalog_.AllReady(); }
  bool HasNews(std::string_view name) const override { return Polls() && catalog_.HasNews(name); }
  std::vector<IndexEntry> Index(std::string_view name) const override {
    return catalog_.Index(name);
  }

  absl::StatusOr<std::unique_ptr<Upload>> BeginUpload(std::string_view name) override {
    RETURN_IF_ERROR(CheckModelName(name));
    RETURN_IF_ERROR(CheckMayChange());
    return Begin(name);
  }

  absl::StatusOr<std::unique_ptr<Upload>> BeginCheck() override { return Begin(""); }

  void Refresh(std::string_view name) override {
    Catalog::Turn turn = catalog_.TakeTurn(name);
    catalog_.Update(turn).IgnoreError();
  }

  absl::StatusOr<UploadResult> Commit(std::unique_ptr<Upload> upload) override {
    RETURN_IF_ERROR(upload->Finish());
    const std::string& name = upload->model_name();
    const bool keep = !name.empty();
    RETURN_IF_ERROR(WriteManifest(upload->folder().path(), upload->manifest()));
    // The config.pbtxt at the top of the model's folder will hold for this version too.
    const ModelFolder staged{.name = name,
                             .folder = keep ? store_.layout().root() / name : Path(),
                             .in_store = keep,
                             .versions = {{1, {.folder = upload->folder().path()}}}};
    ModelVersion loaded = loader_.Load(
        {.model = staged, .version = 1, .verify = false, .run_samples = true, .serve = keep});
    UploadResult result{.report = loaded.report,
                        .sha256 = upload->manifest().at(std::string(kModelFile))};
    if (loaded.model == nullptr) return result;

    Catalog::Turn turn = catalog_.TakeTurn(name);
    const absl::StatusOr<Store::Published> published =
        store_.Publish(name, upload->folder(), upload->manifest());
    if (!published.ok()) return UpdateAfter(turn, published.status());
    result.version = loaded.version = published->version;
    result.unchanged = published->unchanged;
    if (NeedsItsPath(*loaded.model)) loaded = {};
    turn->wanted = true;
    turn->set_override({});
    RETURN_IF_ERROR(catalog_.Update(turn, {.prepared = std::move(loaded)}));
    RETURN_IF_ERROR(CheckServed(*turn.entry, result));
    ApplyRetention(turn);
    return result;
  }

  absl::StatusOr<std::vector<int64_t>> Delete(std::string_view name, int64_t version) override {
    RETURN_IF_ERROR(CheckModelName(name));
    RETURN_IF_ERROR(CheckMayChange());
    Catalog::Turn turn = catalog_.TakeTurn(name);
    absl::StatusOr<std::vector<int64_t>> removed = store_.Remove(name, version);
    if (absl::IsNotFound(removed.status()) && options_.extra_models.contains(std::string(name)) &&
        !store_.layout().Locate(name).ok()) {
      removed = NotInStore(name);
    }
    if (removed.ok() && version == 0) turn->set_override({});
    RETURN_IF_ERROR(UpdateAfter(turn, removed.status()));
    return removed;
  }

  absl::StatusOr<int64_t> Pin(std::string_view name, int64_t version) override {
    return ChangePin(name, [&](const StoredModel& stored, int64_t active) -> PinChoice {
      if (version != 0) {
        RETURN_IF_ERROR(CheckHasVersion(stored.source, version));
        return version;
      }
      const auto& versions = stored.source.versions;
      if (active == 0 && !versions.empty()) active = versions.rbegin()->first;
      const auto after = versions.lower_bound(active);
      if (after != versions.begin()) return std::prev(after)->first;
      return absl::FailedPreconditionError(
          absl::StrFormat("model %s has no version before %d", Quoted(name), active));
    });
  }

  absl::StatusOr<int64_t> Unpin(std::string_view name) override {
    return ChangePin(name, [](const StoredModel&, int64_t) { return 0; });
  }

  absl::Status Load(std::string_view name, const LoadOverrides& overrides) override {
    RETURN_IF_ERROR(CheckMayLoad());
    RETURN_IF_ERROR(CheckModelName(name));
    Override override{.config_json = overrides.config_json};
    if (!overrides.files.empty()) {
      ASSIGN_OR_RETURN(override.files, StageFiles(overrides.files));
    }
    Catalog::Turn turn = catalog_.TakeTurn(name);
    if (override.config_json || override.files) {
      // Tried apart first, so that what is served stays whichever versions the files bring.
      const absl::StatusOr<StoredModel> stored = catalog_.Read(name, override);
      const absl::Status trial = stored.ok() ? TryVersions(*stored) : stored.status();
      if (!trial.ok()) return UpdateAfter(turn, trial);
    }
    turn->wanted = true;
    turn->set_override(std::move(override));
    RETURN_IF_ERROR(Unknown(name, catalog_.Update(turn, {.retry = true})));
    return LoadFailure(*turn.entry);
  }

  absl::Status Unload(std::string_view name) override {
    RETURN_IF_ERROR(CheckMayLoad());
    RETURN_IF_ERROR(CheckModelName(name));
    Catalog::Turn turn = catalog_.TakeTurn(name);
    turn->wanted = false;
    turn->set_override({});
    // As in Triton, unloading what is not there succeeds.
    return UpdateAfter(turn, absl::OkStatus());
  }

 private:
  using PinChoice = absl::StatusOr<int64_t>;

  bool Is(ControlMode mode) const { return options_.control_mode == mode; }

  bool Polls() const {
    return (Is(ControlMode::kAuto) || Is(ControlMode::kPoll)) && options_.poll_interval.count() > 0;
  }

  absl::Status CheckMayChange() const {
    if (!Is(ControlMode::kNone)) return store_.CheckWritable();
    return absl::FailedPreconditionError(
        "the server was started with --model-control-mode=none, so its models cannot be changed");
  }

  absl::Status CheckMayLoad() const {
    if (Is(ControlMode::kAuto) || Is(ControlMode::kExplicit)) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrFormat("explicit model load / unload is not allowed with --model-control-mode=%s",
                        Is(ControlMode::kNone) ? "none" : "poll"));
  }

  static absl::Status Unknown(std::string_view name, const absl::Status& status) {
    if (!absl::IsNotFound(status)) return status;
    return absl::NotFoundError(absl::StrCat("the repository has no model ", Quoted(name)));
  }

  static absl::Status NotInStore(std::string_view name) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "model %s is served from outside the store, so it has no versions to change",
        Quoted(name)));
  }

  // Every turn ends with an update, which also forgets a name that turned out to be no model.
  absl::Status UpdateAfter(Catalog::Turn& turn, absl::Status outcome) {
    catalog_.Update(turn).IgnoreError();
    return outcome;
  }

  absl::StatusOr<std::unique_ptr<StagingFolder>> Stage() const {
    if (store_.CheckWritable().ok()) return StagingFolder::Create(store_.layout().root());
    std::error_code error;
    const Path temporary = std::filesystem::temp_directory_path(error);
    return StagingFolder::Create(error ? "/tmp" : temporary);
  }

  absl::StatusOr<std::unique_ptr<Upload>> Begin(std::string_view name) {
    const int64_t most = options_.upload_limits.max_uploads;
    const int64_t running = ++*uploads_;
    std::shared_ptr<void> slot(nullptr, [uploads = uploads_](void*) { --*uploads; });
    if (running > most) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "--max-uploads allows %s or checks at a time; try again soon", Counted(most, "upload")));
    }
    ASSIGN_OR_RETURN(std::unique_ptr<StagingFolder> folder, Stage());
    return std::make_unique<Upload>(std::string(name), std::move(folder), options_.upload_limits,
                                    std::move(slot));
  }

  absl::StatusOr<std::shared_ptr<StagingFolder>> StageFiles(
      const std::map<std::string, std::string>& files) {
    ASSIGN_OR_RETURN(const std::shared_ptr<Upload> upload, Begin(""));
    for (const auto& [path, bytes] : files) {
      RETURN_IF_ERROR(upload->BeginFile(path));
      RETURN_IF_ERROR(upload->Append(bytes));
    }
    return upload->ReleaseFolder();
  }

  absl::Status TryVersions(const StoredModel& stored) const {
    for (const CheckedVersion& checked : CheckVersions(stored, loader_)) {
      if (checked.report.verdict() != Verdict::kRejected) continue;
      return Invalid("model %s did not load: %s", Quoted(checked.name),
                     ErrorSummary(checked.report.findings));
    }
    return absl::OkStatus();
  }

  // An acknowledged version serves, unless the client is told why it does not.
  static absl::Status CheckServed(const Catalog::Entry& entry, UploadResult& result) {
    const auto state = entry.served.state();
    if (state->loaded.contains(result.version) || state->active > result.version) {
      return absl::OkStatus();
    }
    if (const auto failed = state->failures.find(result.version); failed != state->failures.end()) {
      return absl::InternalError(absl::StrFormat("version %d is stored, but then did not load: %s",
                                                 result.version,
                                                 ErrorSummary(failed->second.findings)));
    }
    FileFindings(kConfigFile, result.report.findings)
        .Warning("version-not-served",
                 absl::StrCat("version ", result.version,
                              " is stored, but version_policy leaves it out"),
                 "Add it to the policy, or pin it with `onnxd rollback --to`");
    return absl::OkStatus();
  }

  void ApplyRetention(Catalog::Turn& turn) {
    if (options_.keep_versions <= 0) return;
    const absl::StatusOr<StoredModel> stored = catalog_.Read(turn->name);
    if (!stored.ok()) return;
    const auto state = turn->served.state();
    int64_t excess = std::ssize(stored->source.versions) - options_.keep_versions;
    for (const auto& [version, source] : stored->source.versions) {
      if (excess-- <= 0) break;
      // What was copied in by hand, or is damaged, is left for a person to decide on.
      if (state->loaded.contains(version) || version == stored->pin ||
          !ReadManifest(source.folder).ok() || !FindDamage(source.folder).empty()) {
        continue;
      }
      const absl::Status status = store_.Remove(turn->name, version).status();
      spdlog::info("model {} version {} is past --keep-versions: {}", Quoted(turn->name), version,
                   status.ok() ? "deleted" : status.message());
    }
    catalog_.Update(turn).IgnoreError();
  }

  absl::StatusOr<int64_t> ChangePin(
      std::string_view name,
      absl::FunctionRef<PinChoice(const StoredModel&, int64_t active)> choose) {
    RETURN_IF_ERROR(CheckModelName(name));
    RETURN_IF_ERROR(CheckMayChange());
    Catalog::Turn turn = catalog_.TakeTurn(name);
    // Another replica may have changed which version is active.
    RETURN_IF_ERROR(Unknown(name, catalog_.Update(turn)));
    ASSIGN_OR_RETURN(const StoredModel stored, catalog_.Read(name));
    if (!stored.source.in_store) return NotInStore(name);
    const auto state = turn->served.state();
    ASSIGN_OR_RETURN(const int64_t version, choose(stored, state->active));
    VersionSet::Extras extras;
    if (version != 0 && !state->loaded.contains(version)) {
      extras.prepared = loader_.Load({.model = stored.source, .version = version});
      if (extras.prepared->model == nullptr) {
        return absl::FailedPreconditionError(
            absl::StrFormat("model %s version %d did not load: %s", Quoted(name), version,
                            ErrorSummary(extras.prepared->report.findings)));
      }
    }
    RETURN_IF_ERROR(store_.SetPin(name, version));
    turn->wanted = true;
    turn->set_override({});
    RETURN_IF_ERROR(catalog_.Update(turn, std::move(extras)));
    const int64_t active = turn->served.state()->active;
    if (active == 0) RETURN_IF_ERROR(LoadFailure(*turn.entry));
    return active;
  }

  void CleanUp() {
    if (store_.CheckWritable().ok() && store_.CheckFormat().ok()) {
      RemoveLeftovers(store_.layout().root());
    }
  }

  void Poll(const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any never;
    std::unique_lock lock(mutex);
    auto cleaned = std::chrono::steady_clock::now();
    const auto stopped = [&] { return stop.stop_requested(); };
    while (!never.wait_for(lock, stop, options_.poll_interval, stopped)) {
      // A newer replica may have moved the store on. What is loaded goes on serving.
      if (!store_.CheckFormat().ok()) continue;
      for (const std::string& name : catalog_.Names()) {
        if (stopped()) return;
        Catalog::Turn turn = catalog_.TakeTurn(name, /*wait=*/false);
        if (turn.entry != nullptr) catalog_.Update(turn).IgnoreError();
      }
      if (std::chrono::steady_clock::now() - cleaned < kLeftoverInterval) continue;
      CleanUp();
      cleaned = std::chrono::steady_clock::now();
    }
  }

  const RegistryOptions options_;
  const RegistryHooks hooks_;
  Store store_;
  const VersionLoader loader_;
  Catalog catalog_;
  // Shared with each upload in progress, which may outlive the registry.
  const std::shared_ptr<std::atomic<int64_t>> uploads_ = std::make_shared<std::atomic<int64_t>>(0);
  std::jthread poller_;
};

}  // namespace

std::string_view ModelStateName(ModelState state) {
  return state == ModelState::kReady     ? "READY"
         : state == ModelState::kLoading ? "LOADING"
                                         : "UNAVAILABLE";
}

absl::StatusOr<std::unique_ptr<Registry>> Registry::Open(RegistryOptions options,
                                                         RegistryHooks hooks) {
  auto registry = std::make_unique<DiskRegistry>(std::move(options), std::move(hooks));
  RETURN_IF_ERROR(registry->OpenStore());
  return registry;
}

}  // namespace onnxd
