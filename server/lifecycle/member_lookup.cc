#include "server/lifecycle/member_lookup.h"

#include <algorithm>
#include <thread>
#include <tuple>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/lifecycle/catalog.h"
#include "server/lifecycle/version_policy.h"
#include "server/lifecycle/version_slot.h"

namespace onnxd {
namespace {

// Changes whenever an ensemble's check of this member could give another result. In on-demand mode,
// a load that follows an eviction does not change it.
auto Fingerprint(const absl::StatusOr<ModelVersionPtr>& found) {
  using Time = std::chrono::system_clock::time_point;
  if (!found.ok()) return std::tuple(int64_t{0}, false, Time());
  const ModelVersion& model = **found;
  return std::tuple(model.version, IsDescribed(model), model.slot ? Time() : model.loaded_at);
}

// The step's version, or 0 if the model's policy does not serve it.
int64_t ServedVersion(const EnsembleStep& step, const StoredModel& stored,
                      const VersionLoader& loader) {
  const VersionRequest request{.model = stored.source,
                               .version = PolicyVersion(stored.source, stored.pin),
                               .config_json = stored.config_json};
  int64_t served = 0;
  SelectVersions(stored.source, loader.ReadPolicy(request).value_or(VersionPolicy{}), stored.pin,
                 [&](int64_t version) {
                   if (served == 0 && (step.version == 0 || step.version == version)) {
                     served = version;
                   }
                   return true;
                 });
  return served;
}

}  // namespace

std::vector<const MemberInfo*> MemberLookup::Describe(const EnsembleConfig& ensemble,
                                                      UsedFiles& files) {
  std::vector<const MemberInfo*> members;
  for (const EnsembleStep& step : ensemble.steps) {
    const auto [member, is_new] = members_.try_emplace({step.model, step.version});
    if (is_new) member->second = Lookup(step, files);
    members.push_back(&member->second);
  }
  return members;
}

absl::StatusOr<StoredModel> MemberLookup::Read(const std::string& name) const {
  if (catalog_ != nullptr) return catalog_->ReadAsServed(name);
  std::error_code ignored;
  const Path parent =
      std::filesystem::absolute(root_.model.folder / "..", ignored).lexically_normal();
  return Store(StoreLayout(parent, "")).Read(name);
}

std::shared_ptr<const EnsembleConfig> MemberLookup::ReadEnsemble(const EnsembleStep& step) const {
  const absl::StatusOr<StoredModel> stored = Read(step.model);
  if (!stored.ok()) return nullptr;
  return loader_.ReadEnsemble({.model = stored->source,
                               .version = ServedVersion(step, *stored, loader_),
                               .config_json = stored->config_json});
}

absl::StatusOr<int> MemberLookup::Height(const EnsembleStep& step, std::vector<std::string>& path) {
  const auto too_deep = [] {
    return absl::FailedPreconditionError(
        absl::StrFormat("ensembles nest more than %d deep", kMaxEnsembleDepth));
  };
  if (std::ranges::count(path, Quoted(step.model)) > 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("the ensembles form a cycle: ", absl::StrJoin(path, " contains "),
                     " contains ", Quoted(step.model)));
  }
  const Key key(step.model, step.version);
  if (!heights_.contains(key)) {
    int height = 0;
    if (const auto ensemble = ReadEnsemble(step)) {
      if (std::ssize(path) >= kMaxEnsembleDepth) return too_deep();
      path.push_back(Quoted(step.model));
      height = 1;
      for (const EnsembleStep& inner : ensemble->steps) {
        ASSIGN_OR_RETURN(const int below, Height(inner, path));
        height = std::max(height, below + 1);
      }
      path.pop_back();
    }
    heights_[key] = height;
  }
  if (std::ssize(path) + heights_[key] > kMaxEnsembleDepth) return too_deep();
  return heights_[key];
}

MemberInfo MemberLookup::Lookup(const EnsembleStep& step, UsedFiles& files) {
  std::vector<std::string> path = {Quoted(root_.model.name)};
  const absl::StatusOr<int> height = Height(step, path);
  MemberInfo info{.status = height.status(), .is_ensemble = height.value_or(0) > 0};
  if (info.status.ok() && root_.serve) info.status = LoadMember(step, info.is_ensemble);
  absl::StatusOr<ModelVersionPtr> found = absl::NotFoundError("");
  if (catalog_ != nullptr) {
    found = catalog_->Find(step.model, step.version);
    files.AddDependency([catalog = catalog_, name = step.model, version = step.version,
                         before = Fingerprint(found)] {
      return Fingerprint(catalog->Find(name, version)) != before;
    });
  }
  if (!info.status.ok()) return info;
  if (!found.ok()) {
    // A check on a server may name models that are stored but not loaded.
    const bool on_disk = !root_.serve && loader_.residency() == nullptr;
    const absl::Status status = on_disk ? CheckOnDisk(step, info) : found.status();
    if (!status.ok()) info = {.status = absl::NotFoundError(status.message())};
  } else if (IsDescribed(**found)) {
    info.signature = (*found)->config();
    if (const TaskInfo* task = (*found)->servable->task()) info.task = *task;
  }
  return info;
}

absl::Status MemberLookup::LoadMember(const EnsembleStep& step, bool is_ensemble) {
  const bool is_served = catalog_->Find(step.model, step.version).ok();
  // In on-demand mode, a stored version has a stand-in, and waiting for its lock could mean waiting
  // for a load that needs this one to end.
  if (is_served && loader_.residency() != nullptr) return absl::OkStatus();
  LockedEntry member = catalog_->Lock(step.model, /*wait=*/false);
  while (member.entry == nullptr) {
    // A reload is in progress. The dependency brings the ensemble up to date afterwards.
    if (is_served || loader_.residency() != nullptr) return absl::OkStatus();
    // The ensemble's own lock is held. The member's holder can only be waiting for it if the
    // configs have come to form a cycle, so that is checked again and again.
    heights_.clear();
    std::vector<std::string> path = {Quoted(root_.model.name)};
    RETURN_IF_ERROR(Height(step, path).status());
    RETURN_IF_ERROR(root_.control.Check());
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    member = catalog_->Lock(step.model, /*wait=*/false);
  }
  if (root_.brings_members && !member->wanted.exchange(true)) member->brought = true;
  // A nested ensemble that failed may need its own members brought. It is tried once, however many
  // paths lead to it.
  auto* const tried = root_.tried_ensembles != nullptr ? root_.tried_ensembles : &tried_ensembles_;
  const bool retry = root_.brings_members && is_ensemble && tried->insert(step.model).second;
  catalog_->Update(member, {.retry = retry, .tried_ensembles = tried}).IgnoreError();
  return absl::OkStatus();
}

absl::Status MemberLookup::CheckOnDisk(const EnsembleStep& step, MemberInfo& info) {
  ASSIGN_OR_RETURN(const StoredModel stored, Read(step.model));
  const int64_t version = ServedVersion(step, stored, loader_);
  if (version == 0 && step.version != 0) {
    return Invalid("the model has no version %d that its version_policy serves", step.version);
  }
  const LoadedVersion checked = loader_.Load({.model = stored.source,
                                              .version = version,
                                              .config_json = stored.config_json,
                                              .verify = false,
                                              .serve = false,
                                              .control = root_.control,
                                              .members = this,
                                              .description = &info});
  if (!HasErrors(checked.report.findings)) return absl::OkStatus();
  return Invalid("the model does not load: %s", ErrorSummary(checked.report.findings));
}

}  // namespace onnxd
