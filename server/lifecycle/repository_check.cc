#include "server/lifecycle/repository_check.h"

#include "engine/base/status.h"
#include "server/lifecycle/version_policy.h"
#include "server/store/findings.h"
#include "server/store/store.h"

namespace onnxd {

std::vector<CheckedVersion> CheckVersions(const StoredModel& stored, const VersionLoader& loader,
                                          const RunControl& control) {
  VersionRequest request{.model = stored.source,
                         .version = PolicyVersion(stored.source, stored.pin),
                         .config_json = stored.config_json,
                         .serve = false,
                         .control = control};
  std::vector<CheckedVersion> checked;
  const auto check = [&](int64_t version) {
    request.version = version;
    checked.push_back({stored.source.name, version, loader.Load(request).report});
    return true;
  };
  // If the config cannot be read, the load of the leading version reports that.
  SelectVersions(stored.source, loader.ReadPolicy(request).value_or(VersionPolicy{}), stored.pin,
                 check);
  if (checked.empty()) check(0);
  return checked;
}

absl::StatusOr<CheckedRepository> CheckRepository(const Path& root, const VersionLoader& loader) {
  const Store store(StoreLayout(root, ""));
  RETURN_IF_ERROR(store.CheckFormat());
  ASSIGN_OR_RETURN(const std::vector<std::string> names, store.layout().Names());
  CheckedRepository repository{.findings = store.layout().IgnoredFiles()};
  for (const std::string& name : names) {
    const absl::StatusOr<StoredModel> stored = store.Read(name);
    if (stored.ok()) {
      for (CheckedVersion& version : CheckVersions(*stored, loader)) {
        repository.versions.push_back(std::move(version));
      }
    } else if (!absl::IsNotFound(stored.status())) {
      FileFindings(name, repository.versions.emplace_back(name).report.findings)
          .Error("store-unreadable", stored.status().message());
    }
  }
  return repository;
}

}  // namespace onnxd
