// Triton's habit of giving a model a batch axis when its config does not say otherwise.
#pragma once

#include <string_view>

#include "engine/graph/report.h"
#include "server/config/serving_config.h"

namespace onnxd {

// For a config as the file has it: whether it leaves max_batch_size at 0 and does not list both
// inputs and outputs, while every tensor has a dynamic first dimension.
bool TritonWouldBatch(const ModelSummary& graph, const ServingConfig& config);

// If so, sets max_batch_size. FitConfigToGraph then shows an [N] tensor as [N,1], as Triton does.
void ApplyTritonDefaults(const ModelSummary& graph, const ConfigDefaults& defaults,
                         ServingConfig& config);

// The warning for such a config while the defaults are off.
inline constexpr std::string_view kTritonWouldBatch =
    "max_batch_size stays 0 where Triton would make it 4, so classification is over the whole "
    "tensor and not by sample";
inline constexpr std::string_view kTritonWouldBatchAdvice =
    "Set max_batch_size in the config, or serve with --triton-defaults";

}  // namespace onnxd
