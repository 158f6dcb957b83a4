// Triton's load and unload calls.
#include <algorithm>
#include <set>
#include <thread>

#include "engine/base/status.h"
#include "server/config/pipeline_config.h"
#include "server/lifecycle/catalog.h"
#include "server/lifecycle/registry.h"
#include "server/lifecycle/repository_check.h"
#include "server/store/mirror.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

absl::Status CheckModelControlAllowed(ControlMode mode, std::string_view name) {
  if (mode != ControlMode::kNone && mode != ControlMode::kPoll) return CheckModelName(name);
  return absl::FailedPreconditionError(
      absl::StrFormat("explicit model load / unload is not allowed with --model-control-mode=%s",
                      mode == ControlMode::kNone ? "none" : "poll"));
}

// A worker holds a servable for a moment after its last reply. Waiting for that lets the caller
// load another model into the freed memory at once. Requests in progress are not waited for.
void ReleaseWhenUnused(std::vector<std::shared_ptr<Servable>> servables) {
  using namespace std::chrono_literals;
  const auto limit = std::chrono::steady_clock::now() + 100ms;
  for (std::shared_ptr<Servable>& servable : servables) {
    while (servable.use_count() > 1 && std::chrono::steady_clock::now() < limit) {
      std::this_thread::sleep_for(1ms);
    }
    servable.reset();
  }
}

// The models that the steps of these versions name.
std::set<std::string> MembersOf(const std::vector<ModelVersionPtr>& versions) {
  std::set<std::string> names;
  for (const ModelVersionPtr& version : versions) {
    if (version->config().ensemble == nullptr) continue;
    for (const EnsembleStep& step : version->config().ensemble->steps) names.insert(step.model);
  }
  return names;
}

}  // namespace

absl::Status Registry::Load(std::string_view name, const LoadOverrides& overrides) {
  RETURN_IF_ERROR(CheckModelControlAllowed(options_.control_mode, name));
  if (overrides.files.empty()) RETURN_IF_ERROR(RefreshMirrors(*repositories_, name));
  Override override{.config_json = overrides.config_json};
  if (!overrides.files.empty()) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Upload> upload, BeginTemporaryUpload());
    for (const auto& [path, bytes] : overrides.files) {
      RETURN_IF_ERROR(upload->BeginFile(path));
      RETURN_IF_ERROR(upload->Append(bytes));
    }
    ASSIGN_OR_RETURN(override.files, upload->ReleaseFolder());
  }
  LockedEntry model = catalog_->Lock(name);
  if (override.config_json || override.files) {
    // Validate the override before applying it, so that a bad one leaves the served versions
    // untouched, even if it has other version numbers.
    const absl::StatusOr<StoredModel> stored = catalog_->Read(name, override);
    if (!stored.ok()) return SyncAndReturn(model, stored.status());
    for (const CheckedVersion& checked :
         CheckVersions(*stored, *loader_, {.cancelled = &stopping_})) {
      if (checked.report.verdict() != Verdict::kRejected) continue;
      return SyncAndReturn(model, MakeLoadError(name, /*version=*/0, checked.report.findings,
                                                absl::StatusCode::kInvalidArgument));
    }
  }
  model->wanted = true;
  model->brought = false;
  model->set_override(std::move(override));
  RETURN_IF_ERROR(SyncOrNotFound(model, /*retry=*/true));
  absl::Status status = LastLoadStatus(model);
  model.lock.unlock();
  catalog_->UpdateEnsembles();
  return status;
}

absl::Status Registry::Unload(std::string_view name, bool dependents) {
  RETURN_IF_ERROR(CheckModelControlAllowed(options_.control_mode, name));
  LockedEntry model = catalog_->Lock(name);
  model->wanted = false;
  model->brought = false;
  const std::set<std::string> members = dependents ? MembersOf(Loaded(name)) : MembersOf({});
  model->set_override({});
  std::vector<std::shared_ptr<Servable>> servables;
  for (const ModelVersionPtr& version : Loaded(name)) servables.push_back(version->servable);
  // As in Triton, unloading what is not there succeeds.
  absl::Status status = SyncAndReturn(model, absl::OkStatus());
  ReleaseWhenUnused(std::move(servables));
  model.lock.unlock();
  for (const std::string& member : members) {
    LockedEntry entry = catalog_->Lock(member);
    const bool brought = entry->brought;
    SyncAndReturn(entry, absl::OkStatus()).IgnoreError();
    entry.lock.unlock();
    if (brought && !MembersOf(Loaded()).contains(member)) status.Update(Unload(member, true));
  }
  catalog_->UpdateEnsembles();
  return status;
}

}  // namespace onnxd
