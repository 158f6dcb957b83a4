#include "server/servables/load_servable.h"

#include <algorithm>
#include <array>

#include "server/servables/ensemble/load_ensemble.h"
#include "server/servables/graph/load_graph.h"
#include "server/servables/model_cache.h"
#include "server/servables/precision.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

struct ServableKind {
  // Whether the version's files and config are of this kind.
  bool (*matches)(const ServableSource& source);
  decltype(&LoadServable) load;
};

// The first kind that matches loads the version. A plain graph takes whatever is left.
constexpr std::array kKinds = {
    ServableKind{
        [](const ServableSource& source) { return source.config && source.config->ensemble; },
        LoadEnsemble},
    ServableKind{[](const ServableSource&) { return true; }, LoadGraph},
};

void ReportUnusedCache(const ServableOptions& options, std::string_view config_name,
                       Report& report) {
  const bool is_random = DrawsRandomNumbers(report.summary);
  if (options.cache != nullptr && !is_random) return;
  FileFindings(config_name, report.findings)
      .Warning("config-ignored", "response_cache is ignored",
               is_random ? "The graph draws random numbers, so every request is computed"
                         : "It needs a server that has --cache-config local,size=BYTES");
}

}  // namespace

std::shared_ptr<Servable> LoadServable(ServableSource source, const ServableOptions& options,
                                       Report& report, UsedFiles& files) {
  const auto* const kind =
      std::ranges::find_if(kKinds, [&](const ServableKind& each) { return each.matches(source); });
  ServableOptions own = options;
  own.load.precision = ChoosePrecision(source, options.load.precision, report.findings);
  const bool wants_cache = source.config && source.config->response_cache;
  if (wants_cache && options.cache == nullptr) source.config->response_cache = false;
  const std::string_view config_name = source.config_name;
  const std::shared_ptr<ModelStats> stats = source.stats;
  std::shared_ptr<Servable> servable = kind->load(std::move(source), own, report, files);
  if (wants_cache) ReportUnusedCache(options, config_name, report);
  if (servable == nullptr || options.cache == nullptr) return servable;
  return WithResponseCache(std::move(servable), report.summary, options.cache, stats);
}

}  // namespace onnxd
