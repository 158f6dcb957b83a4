// The decoder for any graph: each sequence has a run of its own, which takes the past as inputs and
// returns a longer copy of it.
#pragma once

#include <memory>

#include "engine/generation/decoder_base.h"

namespace onnxd {

// The encoder has been moved from `graphs` to `parts`.
absl::StatusOr<std::shared_ptr<const Decoder>> MakeCopyingDecoder(DecoderGraphs graphs,
                                                                  DecoderBase::Parts parts,
                                                                  const LoadOptions& options,
                                                                  const RunEnvironment& load);

}  // namespace onnxd
