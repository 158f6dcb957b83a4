// Learns about a decoder by inferring it for given lengths, without running it on any tokens.
#pragma once

#include <functional>
#include <vector>

#include "engine/decoder.h"
#include "engine/generation/decoder_graphs.h"

namespace onnxd {

// Indexed by ValueId. Masks, positions and the like, which follow from the lengths, have their
// content.
using Probe = std::vector<ValueInfo>;

// `visit` is called once a node has been inferred, and may give its outputs a content.
absl::StatusOr<Probe> ProbeGraph(
    const DecoderGraph& decoder, std::span<const CacheEntry> entries, const Lengths& lengths,
    const RunControl& control,
    const std::function<absl::Status(const Node&, const NodeOperands&)>& visit = nullptr);

// Fills in all but the size of the weights and the kind of cache. Fails if the graphs cannot take a
// step.
absl::StatusOr<DecoderInfo> MeasureDecoder(const DecoderGraphs& graphs, const RunControl& control);

}  // namespace onnxd
