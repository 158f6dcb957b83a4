// Checks a repository as a server would load it, without serving or changing it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/lifecycle/version_loader.h"
#include "server/store/store.h"

namespace onnxd {

struct CheckedVersion {
  std::string name;
  // 0 for a model that has no version to load.
  int64_t version = 0;
  Report report;
};

// The versions that the model's policy asks for, the active one first.
std::vector<CheckedVersion> CheckVersions(const StoredModel& stored, const VersionLoader& loader,
                                          const RunControl& control = {});

struct CheckedRepository {
  // Findings about the repository itself rather than one model.
  std::vector<Finding> findings;
  std::vector<CheckedVersion> versions;
};

absl::StatusOr<CheckedRepository> CheckRepository(const Path& root, const VersionLoader& loader);

}  // namespace onnxd
