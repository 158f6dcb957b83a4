#pragma once

#include "engine/graph/report.h"
#include "server/config/serving_config.h"
#include "server/store/findings.h"

namespace onnxd {

// Fills in from the graph what the config leaves out, which may be everything. Each contradiction
// is an error whose advice shows the corrected lines.
void FitConfigToGraph(const ModelSummary& graph, ServingConfig& config, FileFindings& findings);

}  // namespace onnxd
