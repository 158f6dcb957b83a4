#include "server/servables/ensemble/ensemble_members.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/ensemble/ensemble_servable.h"
#include "server/servables/member_info.h"
#include "server/servables/model_cache.h"

namespace onnxd {

// Nested ensembles are found first, since they hold no weights. All the other models then come from
// one call, so that the request holds none of them while it waits for another to load.
struct EnsembleMembers::Search : std::enable_shared_from_this<Search> {
  using Steps = std::vector<const EnsembleStep*>;

  Search(const Servable& root, ModelFinder& finder, const RunControl& control, Callback done)
      : root(root), finder(finder), control(control), done(std::move(done)) {}

  void Add(const Servable& ensemble) {
    const std::vector<EnsembleStep>& steps = ensemble.signature().ensemble->steps;
    for (size_t i = 0; i < steps.size(); ++i) {
      if (!members->models_.try_emplace({steps[i].model, steps[i].version}).second) continue;
      (PlanOf(ensemble).nested[i] ? nested : plain).push_back(&steps[i]);
    }
  }

  void Continue() {
    if (nested.empty() && plain.empty()) return Finish();
    Steps steps = std::exchange(nested.empty() ? plain : nested, {});
    std::vector<WantedModel> wanted;
    wanted.reserve(steps.size());
    for (const EnsembleStep* step : steps) wanted.push_back({step->model, step->version});
    finder.Find(std::move(wanted), control,
                [self = shared_from_this(),
                 steps = std::move(steps)](absl::StatusOr<std::vector<FoundModel>> found) {
                  found.ok() ? self->Take(steps, *found) : self->done(found.status());
                });
  }

  void Take(const Steps& steps, std::vector<FoundModel>& found) {
    for (size_t i = 0; i < steps.size(); ++i) {
      const Servable& servable = *found[i].servable;
      members->models_[{steps[i]->model, steps[i]->version}] = std::move(found[i]);
      if (!servable.signature().ensemble) continue;
      any_nested = true;
      Add(servable);
    }
    // A round finds one level of ensembles, or the other models.
    if (++rounds > 2 * kMaxEnsembleDepth) return done(TooDeep());
    Continue();
  }

  // Each ensemble was checked when it was loaded, but they may have changed one by one since.
  void Finish() {
    if (any_nested && Height(root, 1) > kMaxEnsembleDepth) return done(TooDeep());
    done(std::move(members));
  }

  // The levels of ensembles from this one down. A cycle gives a number above the limit.
  int Height(const Servable& servable, int depth) {
    if (!servable.signature().ensemble) return 0;
    if (depth > kMaxEnsembleDepth) return depth;
    const auto [known, is_new] = heights.try_emplace(&servable, kMaxEnsembleDepth + 1);
    if (!is_new) return known->second;
    int below = 0;
    for (const EnsembleStep& step : servable.signature().ensemble->steps) {
      below = std::max(below, Height(*members->Of(step).servable, depth + 1));
    }
    return heights[&servable] = below + 1;
  }

  static absl::Status TooDeep() {
    return absl::FailedPreconditionError(absl::StrFormat(
        "its ensembles contain each other, or nest more than %d deep", kMaxEnsembleDepth));
  }

  const Servable& root;
  ModelFinder& finder;
  const RunControl control;
  const Callback done;
  std::shared_ptr<EnsembleMembers> members = std::make_shared<EnsembleMembers>();
  // The steps whose models have yet to be found.
  Steps nested;
  Steps plain;
  int rounds = 0;
  bool any_nested = false;
  absl::flat_hash_map<const Servable*, int> heights;
};

void EnsembleMembers::Find(const Servable& ensemble, ModelFinder& finder, const RunControl& control,
                           Callback done) {
  const auto search = std::make_shared<Search>(ensemble, finder, control, std::move(done));
  search->Add(ensemble);
  search->Continue();
}

const FoundModel& EnsembleMembers::Of(const EnsembleStep& step) const {
  return models_.find({step.model, step.version})->second;
}

std::vector<uint64_t> EnsembleMembers::CacheIds() const {
  std::vector<uint64_t> ids;
  for (const auto& [wanted, found] : models_) {
    ids.push_back(MaySample(*found.servable) ? 0 : found.servable->cache_id);
  }
  return ids;
}

}  // namespace onnxd
