// The decoder whose caches grow in place, and whose sequences share one run in each step.
#pragma once

#include <memory>

#include "engine/generation/decoder_base.h"
#include "engine/generation/token_graph.h"

namespace onnxd {

absl::StatusOr<std::shared_ptr<const Decoder>> MakeResidentDecoder(ResidentGraphs graphs,
                                                                   DecoderBase::Parts parts,
                                                                   const LoadOptions& options,
                                                                   const RunEnvironment& load);

}  // namespace onnxd
