// Triton's config auto-completion, which gives a model a batch axis unless its config says
// otherwise.
#pragma once

#include <string_view>

#include "engine/graph/report.h"
#include "server/config/serving_config.h"

namespace onnxd {

// Whether the config, as parsed from the file, leaves max_batch_size at 0 and does not list both
// inputs and outputs, while every tensor has a dynamic first dimension.
bool TritonWouldBatch(const ModelSummary& graph, const ServingConfig& config);

// Sets max_batch_size if TritonWouldBatch is true, unless the default size is 0. FitConfigToGraph
// then shows an [N] tensor as [N,1], as Triton does.
void ApplyTritonDefaults(const ModelSummary& graph, const ConfigDefaults& defaults,
                         ServingConfig& config);

// The warning for a config that Triton would batch, while the defaults are off.
inline constexpr std::string_view kTritonWouldBatch =
    "max_batch_size stays 0 where Triton would make it 4, so classification is over the whole "
    "tensor and not by sample";
inline constexpr std::string_view kTritonWouldBatchAdvice =
    "Set max_batch_size in the config, or serve with --triton-defaults";

}  // namespace onnxd
