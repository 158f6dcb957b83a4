#include "engine/runtime/batching.h"

namespace onnxd {

Batching ProveRowsIndependent(const Graph& /*graph*/, std::span<const ValueSpec> /*inputs*/,
                              std::span<const ValueSpec> /*outputs*/) {
  return {.obstacle = "the rows are not proved to be independent"};
}

}  // namespace onnxd
