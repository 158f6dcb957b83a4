#include "server/servables/load_servable.h"

#include <algorithm>
#include <array>

#include "server/servables/graph/load_graph.h"
#include "server/servables/precision.h"

namespace onnxd {
namespace {

struct ServableKind {
  // Whether the version's files and config are of this kind.
  bool (*matches)(const ServableSource& source);
  decltype(&LoadServable) load;
};

// The first kind that matches loads the version. A plain graph takes whatever is left.
constexpr std::array kKinds = {
    ServableKind{[](const ServableSource&) { return true; }, LoadGraph},
};

}  // namespace

std::shared_ptr<Servable> LoadServable(ServableSource source, const ServableOptions& options,
                                       Report& report, UsedFiles& files) {
  const auto* const kind =
      std::ranges::find_if(kKinds, [&](const ServableKind& each) { return each.matches(source); });
  ServableOptions own = options;
  own.load.precision = ChoosePrecision(source, options.load.precision, report.findings);
  return kind->load(std::move(source), own, report, files);
}

}  // namespace onnxd
