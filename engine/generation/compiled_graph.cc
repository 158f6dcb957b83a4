#include "engine/generation/compiled_graph.h"

#include "engine/generation/packed_embeddings.h"
#include "engine/runtime/compile.h"

namespace onnxd {

absl::StatusOr<std::unique_ptr<const CompiledGraph>> CompiledGraph::Make(
    DecoderGraph source, const LoadOptions& options, const RunEnvironment& load) {
  if (options.rewrites && options.precision == Precision::kFloat32) PackEmbeddings(source.graph);
  RETURN_IF_ERROR(Compile(source.graph, options.rewrites, options.limits, load, options.precision));
  ASSIGN_OR_RETURN(Reservation bookkeeping, Reservation::Make(BookkeepingBytes(source.graph)));
  return std::unique_ptr<const CompiledGraph>(
      new CompiledGraph(std::move(source), std::move(bookkeeping)));
}

}  // namespace onnxd
