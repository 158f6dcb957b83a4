#include "server/api/api.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>

#include "absl/strings/numbers.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "inference.pb.h"
#include "server/api/admin.h"
#include "server/api/background.h"
#include "server/api/descriptions.h"
#include "server/api/evicting_room_maker.h"
#include "server/api/model_broker.h"
#include "server/api/sequence_router.h"
#include "server/api/shared_memory.h"
#include "server/api/transfer_gate.h"
#include "server/api/version.h"
#include "server/api/worker_pool.h"
#include "server/lifecycle/trial.h"
#include "server/lifecycle/version_slot.h"
#include "server/metrics/exposition.h"
#include "server/scheduler/scheduler.h"
#include "server/servables/response_cache.h"
#include "server/store/mirror.h"
#include "server/telemetry/telemetry.h"

namespace onnxd {
namespace {

using Clock = RunControl::Clock;

// Returns 0 for the active version. No version has that number, so a client cannot name it.
absl::StatusOr<int64_t> ParseVersion(std::string_view name, std::string_view text) {
  int64_t version = 0;
  if (text.empty()) return version;
  if (!absl::SimpleAtoi(text, &version) || version < 0) {
    return Invalid("expected a version number, but got %s", Quoted(text));
  }
  if (version > 0) return version;
  return absl::NotFoundError(absl::StrCat("Request for unknown model: ", Quoted(name),
                                          " has no version 0; they start at 1"));
}

// Stands for what nothing else counts: the program's code, thread stacks, and malloc's own tables.
// A budget of 512 MiB or less is left whole, since models need it more. Loading on demand fills any
// budget, so there only 64 MiB are.
int64_t ProgramBytes(ControlMode mode) {
  constexpr int64_t kHalfGiB = 512 << 20;
  const int64_t left_whole = mode == ControlMode::kOnDemand ? 64 << 20 : kHalfGiB;
  return std::clamp<int64_t>(MemoryBudget() - left_whole, 0, kHalfGiB) / 8;
}

class ServingApi final : public Api, private ModelFinder {
 public:
  explicit ServingApi(ApiOptions options)
      : options_(std::move(options)),
        scheduler_(options_.scheduler, options_.registry.load.threads
                                           ? options_.registry.load.threads->capacity()
                                           : options_.scheduler.threads) {}

  // Loads that wait for a trial run must end before the registry can.
  ~ServingApi() override { Abort(); }

  absl::Status Open() {
    ASSIGN_OR_RETURN(program_memory_,
                     Reservation::Make(ProgramBytes(options_.registry.control_mode)));
    RegistryOptions registry = options_.registry;
    registry.finder = this;
    ASSIGN_OR_RETURN(registry_, Registry::Open(std::move(registry), scheduler_));
    broker_.emplace(*registry_, OnDemand(), options_.scheduler.max_queue_size);
    if (OnDemand()) room_maker_.emplace(*registry_);
    admin_.emplace(*registry_);
    return absl::OkStatus();
  }

  absl::Status Start() override {
    absl::Status status = registry_->Start();
    started_ = true;
    return status;
  }
  void BeginDrain() override { draining_ = true; }
  void Abort() override {
    if (registry_ != nullptr) registry_->StopLoading();
    scheduler_.Abort();
  }

  void Tick() override {
    const auto now = std::chrono::steady_clock::now();
    transfers_.Tick(now);
    background_.Tick(now);
    broker_->Tick();
    sequences_.Tick();
  }

  TransferGate& transfers() override { return transfers_; }
  WorkerPool& codec_threads() override { return codec_threads_; }
  Telemetry& telemetry() override { return *options_.telemetry; }
  SharedMemory* shared_memory() override {
    return options_.allow_shared_memory ? &shared_memory_ : nullptr;
  }

  absl::Status Authorize(const Caller& caller, Privilege needed) const override {
    absl::Status status = onnxd::Authorize(options_.access, caller, needed);
    if (status.ok()) return status;
    if (needed == Privilege::kAdmin) WriteAuditLog(caller, {.action = "authorize"}, status);
    const absl::MutexLock lock(counts_mutex_);
    ++counts_.denied_calls;
    return status;
  }

  bool Ready() const override {
    return started_ && !draining_ && (!options_.strict_readiness || registry_->AllReady()) &&
           (!options_.require_model || !registry_->Loaded().empty());
  }

  std::string MetricsText() const override {
    ServerSnapshot server{.release = std::string(ServerVersion()),
                          .ready = Ready(),
                          .load_failing = started_ && registry_->AnyLoadFailing(),
                          .threads = options_.scheduler.threads,
                          .runs_in_progress = scheduler_.RunsInProgress(),
                          .busy_seconds = scheduler_.BusySeconds(),
                          .sequences = sequences_.Counts(),
                          .buckets = CountsOfMirrors()};
    for (const ModelVersionPtr& model : registry_->Loaded()) {
      if (!IsDescribed(*model)) continue;
      server.models.push_back(
          {model->name, model->version, model->stats->Totals(), IsResident(*model)});
      const std::shared_ptr<const Trial> trial = model->trial->Get();
      if (trial && trial->plan().version == model->version) {
        server.models.back().trial = trial->Totals();
      }
    }
    {
      const absl::MutexLock lock(counts_mutex_);
      server.counts = counts_;
    }
    admin_->FillUploadCounts(server.counts);
    if (const auto& cache = options_.registry.cache) server.cache_bytes = cache->bytes();
    if (const SpanExporter* exporter = options_.telemetry->exporter()) {
      server.spans = {exporter->exported(), exporter->dropped()};
    }
    return PrometheusText(server);
  }

  void Infer(InferRequest request, InferCallback done, std::shared_ptr<PieceSink> pieces) override {
    if (request.sequence.has_id() && request.malformed.ok()) {
      const absl::StatusOr<int64_t> version =
          ParseVersion(request.model_name, request.model_version);
      if (version.ok()) return sequences_.Infer(*version, std::move(request), std::move(done));
    }
    absl::StatusOr<ModelVersionPtr> model = Find(request.model_name, request.model_version);
    if (!MayAppear(model.status())) {
      Route(model, std::move(request), std::move(done), std::move(pieces));
      return;
    }
    std::string name = request.model_name;
    LoadIfChanged(std::move(name), [this, request = std::move(request), done = std::move(done),
                                    pieces = std::move(pieces)](const absl::Status& status) {
      Route(status.ok() ? Find(request.model_name, request.model_version) : status, request, done,
            pieces);
    });
  }

  void AwaitModel(const std::string& name, std::string_view version,
                  std::function<void(const absl::Status&)> then) override {
    if (name.empty() || !MayAppear(Find(name, version).status())) return then(absl::OkStatus());
    // Enough for a small model to load.
    constexpr auto kMaxWait = std::chrono::milliseconds(250);
    LoadIfChanged(name, std::move(then), kMaxWait);
  }

  void AwaitDescription(const std::string& name, std::string_view version,
                        const RunControl& control,
                        std::function<void(const absl::Status&)> then) override {
    if (!OnDemand()) return AwaitModel(name, version, std::move(then));
    if (name.empty()) {
      constexpr TaskNeed kAnyTask{[](TaskKind) { return true; }};
      return DescribeChoices(*this, options_.default_model, kAnyTask, control, std::move(then));
    }
    AwaitModel(name, version,
               [=, this, version = std::string(version),
                then = std::move(then)](const absl::Status& status) {
                 const ModelVersionPtr found = Find(name, version).value_or(nullptr);
                 if (!status.ok() || found == nullptr || IsDescribed(*found)) return then(status);
                 const auto loaded = [then](const absl::StatusOr<ModelVersionPtr>& model) {
                   // The caller's own lookup says why a model is missing.
                   then(absl::IsNotFound(model.status()) ? absl::OkStatus() : model.status());
                 };
                 broker_->Acquire({name, version.empty() ? 0 : found->version}, control, loaded,
                                  /*may_be_canary=*/false);
               });
  }

  void Acquire(const std::string& name, std::string_view version, const RunControl& control,
               ModelCallback then) override {
    AcquireFound(Find(name, version), version, control, std::move(then));
  }

  void AcquireForTask(const std::string& name, const TaskNeed& need, std::string_view version,
                      const RunControl& control, ModelCallback then) override {
    auto choose = [=, this, version = std::string(version),
                   then = std::move(then)](const absl::Status& status) {
      if (!status.ok()) return AcquireFound(status, version, control, then);
      const absl::StatusOr<ModelVersionPtr> found = FindForTask(name, need, version);
      if (!found.ok() || ModelBroker::IsDirect(**found)) return then(found);
      // A canary, or a version that has changed meanwhile, may have another task.
      AcquireFound(found, version, control, [need, then](absl::StatusOr<ModelVersionPtr> model) {
        const absl::Status fits = model.ok() ? CheckFits(**model, need) : absl::OkStatus();
        fits.ok() ? then(std::move(model)) : then(fits);
      });
    };
    if (name.empty() && OnDemand()) {
      return DescribeChoices(*this, options_.default_model, need, control, std::move(choose));
    }
    AwaitDescription(name, version, control, std::move(choose));
  }

  absl::StatusOr<ModelVersionPtr> Find(std::string_view name, std::string_view version) override {
    ASSIGN_OR_RETURN(const int64_t number, ParseVersion(name, version));
    absl::StatusOr<ModelVersionPtr> model = registry_->Find(name, number);
    if (!model.ok() && !started_) return absl::UnavailableError("the server is starting");
    return model;
  }

  std::vector<ModelVersionPtr> LoadedVersions(std::string_view name) const override {
    return registry_->Loaded(name);
  }

  std::vector<ModelVersionPtr> ActiveModels() const override {
    std::vector<ModelVersionPtr> models = registry_->Loaded();
    std::erase_if(models, [&](const ModelVersionPtr& model) {
      const absl::StatusOr<ModelVersionPtr> active = registry_->Find(model->name);
      return !active.ok() || (*active)->version != model->version;
    });
    return models;
  }

  absl::StatusOr<ModelVersionPtr> FindForTask(std::string_view name, const TaskNeed& need,
                                              std::string_view version) override {
    absl::StatusOr<ModelVersionPtr> model =
        name.empty() && !started_ ? absl::UnavailableError("the server is starting")
                                  : ChooseModel(*this, name, version, options_.default_model, need);
    if (!model.ok()) CountUnrouted(model.status());
    return model;
  }

  absl::StatusOr<bool> ModelReady(std::string_view name, std::string_view version) override {
    absl::Status status = Find(name, version).status();
    if (status.ok() || absl::IsUnavailable(status)) return status.ok();
    // Clients poll this after an unload, and expect false rather than an error.
    if (absl::IsNotFound(status) && version.empty() && !name.empty() &&
        !registry_->Index(name).empty()) {
      return false;
    }
    return status;
  }

  void ServerMetadata(inference::ServerMetadataResponse& out) const override {
    DescribeServer(out);
    if (options_.allow_shared_memory) out.add_extensions("system_shared_memory");
    out.set_name(options_.server_name);
  }

  absl::Status ModelMetadata(std::string_view name, std::string_view version,
                             inference::ModelMetadataResponse& out) override {
    ASSIGN_OR_RETURN(const ModelVersionPtr model, FindDescribed(name, version));
    DescribeTensors(*model, out);
    for (const ModelVersionPtr& loaded :
         version.empty() ? registry_->Loaded(name) : std::vector{model}) {
      out.add_versions(absl::StrCat(loaded->version));
    }
    return absl::OkStatus();
  }

  absl::Status ModelConfig(std::string_view name, std::string_view version,
                           inference::ModelConfig& out) override {
    ASSIGN_OR_RETURN(const ModelVersionPtr model, FindDescribed(name, version));
    DescribeConfig(*model, out);
    return absl::OkStatus();
  }

  absl::Status ModelStatistics(std::string_view name, std::string_view version,
                               inference::ModelStatisticsResponse& out) override {
    ModelVersionPtr named;
    if (!name.empty()) {
      ASSIGN_OR_RETURN(named, Find(name, version));
    }
    const bool only_named = named != nullptr && !version.empty();
    for (const ModelVersionPtr& model : only_named ? std::vector{named} : registry_->Loaded(name)) {
      DescribeStatistics(*model, *out.add_model_stats());
    }
    return absl::OkStatus();
  }

  void RepositoryIndex(bool ready_only, inference::RepositoryIndexResponse& out) const override {
    for (const IndexEntry& entry : registry_->Index()) {
      if (ready_only && entry.state != ModelState::kReady) continue;
      inference::RepositoryIndexResponse::ModelIndex& listed = *out.add_models();
      listed.set_name(Printable(entry.name));
      if (entry.version > 0) listed.set_version(absl::StrCat(entry.version));
      listed.set_state(ModelStateName(entry.state));
      listed.set_reason(entry.reason);
    }
  }

  Admin& admin() override { return *admin_; }

  absl::Status InBackground(std::function<void()> task) override {
    return background_.Run(std::move(task));
  }

 private:
  bool OnDemand() const { return options_.registry.control_mode == ControlMode::kOnDemand; }

  void Find(std::vector<WantedModel> wanted, const RunControl& control, Callback done) override {
    broker_->Find(std::move(wanted), control, std::move(done));
  }

  absl::StatusOr<ModelVersionPtr> FindDescribed(std::string_view name, std::string_view version) {
    ASSIGN_OR_RETURN(ModelVersionPtr model, Find(name, version));
    if (IsDescribed(*model)) return model;
    return absl::UnavailableError(absl::StrCat("model ", Quoted(name), " has just changed"));
  }

  // Acquire, for what Find gave for `version`.
  void AcquireFound(const absl::StatusOr<ModelVersionPtr>& found, std::string_view version,
                    const RunControl& control, ModelCallback then) {
    if (found.ok() && ModelBroker::IsDirect(**found)) return then(found);
    auto counted = [this, then = std::move(then)](absl::StatusOr<ModelVersionPtr> model) {
      if (!model.ok()) CountUnrouted(model.status());
      then(std::move(model));
    };
    if (!found.ok()) return counted(found);
    broker_->Acquire({(*found)->name, version.empty() ? 0 : (*found)->version}, control,
                     std::move(counted));
  }

  // Whether the store may have the model or version that a lookup missed, as it does just after an
  // upload to another replica.
  bool MayAppear(const absl::Status& lookup) const {
    return (absl::IsNotFound(lookup) || absl::IsUnavailable(lookup)) && started_;
  }

  // Calls `then` once the model is in step with the store, or its load has taken `max_wait`. The
  // store is read on other threads, so that a slow disk holds up no other call.
  void LoadIfChanged(std::string name, std::function<void(const absl::Status&)> then,
                     std::optional<Clock::duration> max_wait = {}) {
    store_readers_.Run([this, name = std::move(name), then = std::move(then), max_wait] {
      if (!registry_->ChangedOnDisk(name)) return then(absl::OkStatus());
      const absl::Status waiting = background_.RunShared(
          name, [this, name] { registry_->Refresh(name); }, [then] { then(absl::OkStatus()); },
          max_wait ? std::optional(Clock::now() + *max_wait) : std::nullopt);
      if (!waiting.ok()) then(waiting);
    });
  }

  void CountUnrouted(const absl::Status& status) {
    const absl::MutexLock lock(counts_mutex_);
    ++counts_.unrouted[static_cast<int>(onnxd::OutcomeOf(status))];
  }

  void Route(const absl::StatusOr<ModelVersionPtr>& found, InferRequest request, InferCallback done,
             std::shared_ptr<PieceSink> pieces) {
    // A malformed request only has to be counted, which needs no load.
    if (found.ok() && (ModelBroker::IsDirect(**found) || !request.malformed.ok())) {
      return SubmitRequest(*found, std::move(request), std::move(done), std::move(pieces));
    }
    // The wait for a load is time in a queue.
    RunControl wait = request.control;
    if (request.timeout.count() > 0) {
      const auto timeout =
          std::min<std::chrono::microseconds>(request.timeout, std::chrono::days(1));
      wait.deadline = std::min(wait.deadline, Clock::now() + timeout);
    }
    const std::string version = request.model_version;
    AcquireFound(
        found, version, wait,
        [this, request = std::move(request), done = std::move(done),
         pieces = std::move(pieces)](const absl::StatusOr<ModelVersionPtr>& model) mutable {
          if (model.ok())
            return broker_->Submit(*model, std::move(request), std::move(done), std::move(pieces));
          const bool timed_out =
              absl::IsDeadlineExceeded(model.status()) && !request.control.Interrupted();
          done(timed_out
                   ? absl::UnavailableError("Request timeout expired while the model was loading")
                   : model.status());
        });
  }

  const ApiOptions options_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> draining_ = false;
  mutable absl::Mutex counts_mutex_;
  mutable ServerCounts counts_ ABSL_GUARDED_BY(counts_mutex_);
  Reservation program_memory_;
  SharedMemory shared_memory_;
  TransferGate transfers_;
  WorkerPool codec_threads_{std::max(options_.scheduler.threads, 2)};
  // Outlives the workers, which still use it for a moment after a reply.
  SequenceRouter sequences_{*this, options_.scheduler.max_queue_size};
  // Order matters: each member uses those declared before it.
  Scheduler scheduler_;
  std::unique_ptr<Registry> registry_;
  std::optional<ModelBroker> broker_;
  std::optional<EvictingRoomMaker> room_maker_;
  std::optional<Admin> admin_;
  Background background_;
  WorkerPool store_readers_{4};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Api>> Api::Create(ApiOptions options) {
  if (options.telemetry == nullptr) options.telemetry = std::make_shared<Telemetry>();
  auto api = std::make_unique<ServingApi>(std::move(options));
  RETURN_IF_ERROR(api->Open());
  return api;
}

}  // namespace onnxd
