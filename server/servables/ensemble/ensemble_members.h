// The versions that one request to an ensemble runs on, those of nested ensembles included.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/config/pipeline_config.h"
#include "server/servables/model_finder.h"

namespace onnxd {

// Steps that name the same model and version share one choice. Immutable once it is found.
class EnsembleMembers {
 public:
  using Callback = std::function<void(absl::StatusOr<std::shared_ptr<const EnsembleMembers>>)>;

  // Calls `done` as ModelFinder::Find does. `ensemble` must be an ensemble's servable.
  static void Find(const Servable& ensemble, ModelFinder& finder, const RunControl& control,
                   Callback done);

  // `step` belongs to that ensemble, or to one that it contains.
  const FoundModel& Of(const EnsembleStep& step) const;

  // Servable::cache_id of each. It is 0 for a generator too, whose options a step may choose.
  std::vector<uint64_t> CacheIds() const;

 private:
  struct Search;

  // The names point into the configs of the ensembles, which are held for as long as this is.
  absl::flat_hash_map<std::pair<std::string_view, int64_t>, FoundModel> models_;
};

}  // namespace onnxd
