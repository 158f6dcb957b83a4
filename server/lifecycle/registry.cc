// The registry's lookups, and the helpers shared by upload, delete, pin and load.
#include "server/lifecycle/registry.h"

#include <algorithm>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/lifecycle/catalog.h"
#include "server/lifecycle/residency.h"
#include "server/lifecycle/shadows.h"
#include "server/scheduler/scheduler.h"
#include "server/servables/transient_faults.h"
#include "server/store/findings.h"
#include "server/store/names.h"

namespace onnxd {

absl::StatusOr<std::unique_ptr<Registry>> Registry::Open(RegistryOptions options,
                                                         Scheduler& scheduler) {
  std::vector<std::string> roots = options.more_roots;
  roots.insert(roots.begin(), options.root);
  ASSIGN_OR_RETURN(Repositories repositories, Repositories::Open(roots, options.model_name));
  return std::unique_ptr<Registry>(
      new Registry(std::move(options), std::move(repositories), scheduler));
}

Registry::Registry(RegistryOptions options, Repositories repositories, Scheduler& scheduler)
    : options_(std::move(options)),
      load_threads_(static_cast<int>(
          std::clamp<int64_t>(options_.load_threads, 1, scheduler.options().threads))),
      repositories_(std::make_unique<Repositories>(std::move(repositories))),
      residency_(options_.control_mode == ControlMode::kOnDemand ? Residency::Create(load_threads_)
                                                                 : nullptr),
      loader_(std::make_unique<VersionLoader>(
          ServableOptions{.load = options_.load,
                          .config_defaults = options_.config_defaults,
                          .scheduler = &scheduler,
                          .task_limits = options_.task_limits,
                          .finder = options_.finder,
                          .warm_up = residency_ == nullptr,
                          .cache = options_.cache},
          options_.config_name, residency_.get(), [this] { return catalog_.get(); })),
      shadows_(std::make_shared<Shadows>(*this, scheduler)),
      catalog_(std::make_unique<Catalog>(options_, *repositories_, *loader_, stopping_, shadows_)) {
}

Registry::~Registry() {
  StopLoading();
  shadows_->Stop();
}

absl::StatusOr<ModelVersionPtr> Registry::Find(std::string_view name, int64_t version) const {
  return catalog_->Find(name, version);
}

std::vector<ModelVersionPtr> Registry::Loaded(std::string_view name) const {
  return catalog_->Loaded(name);
}

bool Registry::AnyLoadFailing() const { return catalog_->AnyLoadFailing(); }

bool Registry::AllReady() const { return catalog_->AllReady(); }

bool Registry::ChangedOnDisk(std::string_view name) const {
  return (Polls() || residency_ != nullptr) && catalog_->ChangedOnDisk(name);
}

std::vector<IndexEntry> Registry::Index(std::string_view name) const {
  return catalog_->Index(name);
}

absl::StatusOr<VersionSource> Registry::SourceOf(std::string_view name, int64_t version) const {
  ASSIGN_OR_RETURN(const StoredModel model, repositories_->Read(name));
  const auto found = model.source.versions.find(version);
  if (found == model.source.versions.end()) return NotInStore(name);
  return found->second;
}

absl::StatusOr<const Store*> Registry::StoreToChange(std::string_view name) const {
  RETURN_IF_ERROR(CheckModelName(name));
  if (options_.control_mode == ControlMode::kNone) {
    return absl::FailedPreconditionError(
        "the server was started with --model-control-mode=none, so its models cannot be changed");
  }
  ASSIGN_OR_RETURN(const Store* store, repositories_->StoreFor(name));
  RETURN_IF_ERROR(store->CheckWritable());
  return store;
}

absl::Status Registry::SyncOrNotFound(LockedEntry& model, bool retry) {
  // A retry is part of a load that someone has asked for.
  VersionSet::Demand everything;
  absl::Status status =
      catalog_->Update(model, {.retry = retry, .demand = retry ? &everything : nullptr});
  if (!absl::IsNotFound(status)) return status;
  return absl::NotFoundError(absl::StrCat("the repository has no model ", Quoted(model->name)));
}

absl::Status Registry::SyncAndReturn(LockedEntry& model, absl::Status outcome) {
  catalog_->Update(model).IgnoreError();
  return outcome;
}

absl::Status Registry::LastLoadStatus(const LockedEntry& model) {
  const auto state = model->served.state();
  if (state->failures.empty()) return absl::OkStatus();
  const auto& [version, failure] = *state->failures.rbegin();
  return MakeLoadError(model->name, version, failure.findings, absl::StatusCode::kInvalidArgument);
}

absl::Status Registry::MakeLoadError(std::string_view name, int64_t version,
                                     const std::vector<Finding>& findings, absl::StatusCode code) {
  return {
      AreTransient(findings) ? absl::StatusCode::kUnavailable : code,
      absl::StrCat("model ", Quoted(name), version == 0 ? "" : absl::StrCat(" version ", version),
                   " did not load: ", ErrorSummary(findings))};
}

absl::Status Registry::NotInStore(std::string_view name) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "model %s is served from outside the store, so it has no versions to change", Quoted(name)));
}

}  // namespace onnxd
