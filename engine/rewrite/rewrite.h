// A rule, and the pass that applies rules. A file of rules needs no other header of this layer.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "engine/rewrite/graph_patch.h"
#include "engine/rewrite/pattern.h"

namespace onnxd {

struct Rewrite {
  // Shown in profiles. A string literal of lower-case words joined by hyphens.
  std::string_view name;
  // A rule that walks the graph by hand names only its root: Op("Softmax").
  Pattern pattern = AnyValue();
  // Returns what takes the place of the root's output 0, or kNoValue to decline. It may replace
  // other values too, through GraphPatch::Replace; if it replaces only those, it returns the
  // root's own output.
  std::function<ValueId(const Match&, GraphPatch&)> replace;
};

// One pass over the nodes in order, in time linear in the graph. At each node the first rule that
// matches is applied, and the nodes that it adds are visited next. So rules build on each other's
// results, and must not undo them.
void ApplyRewrites(Graph& graph, const OperatorRegistry& operators,
                   const std::vector<Rewrite>& rules);

}  // namespace onnxd
