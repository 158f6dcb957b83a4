// Finds an ensemble's members for its load: in the catalog, which loads them first if need be, or
// else on disk.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "server/config/pipeline_config.h"
#include "server/lifecycle/version_loader.h"
#include "server/servables/member_info.h"
#include "server/store/store.h"

namespace onnxd {

// Serves one load, with those of the nested ensembles that it checks.
class MemberLookup {
 public:
  // Without a catalog, the members are the folders beside the ensemble's.
  MemberLookup(const VersionLoader& loader, Catalog* catalog, const VersionRequest& root)
      : loader_(loader), catalog_(catalog), root_(root) {}

  // One for each step. They live as long as this object. Each member that comes from the catalog
  // becomes a dependency in `files`, so that the ensemble is checked again when it changes.
  std::vector<const MemberInfo*> Describe(const EnsembleConfig& ensemble, UsedFiles& files);

 private:
  using Key = std::pair<std::string, int64_t>;

  absl::StatusOr<StoredModel> Read(const std::string& name) const;
  // Null unless the step's model is an ensemble.
  std::shared_ptr<const EnsembleConfig> ReadEnsemble(const EnsembleStep& step) const;
  // The levels of ensembles from this step down, by the configs on disk. `path` leads to the step.
  absl::StatusOr<int> Height(const EnsembleStep& step, std::vector<std::string>& path);

  MemberInfo Lookup(const EnsembleStep& step, UsedFiles& files);
  absl::Status LoadMember(const EnsembleStep& step, bool is_ensemble);
  absl::Status CheckOnDisk(const EnsembleStep& step, MemberInfo& info);

  const VersionLoader& loader_;
  Catalog* const catalog_;
  const VersionRequest& root_;
  std::map<Key, MemberInfo> members_;
  std::map<Key, int> heights_;
  // Used if this is the outermost ensemble.
  std::set<std::string> tried_ensembles_;
};

}  // namespace onnxd
