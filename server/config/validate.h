#pragma once

#include "engine/graph/report.h"
#include "server/config/serving_config.h"
#include "server/store/findings.h"

namespace onnxd {

// Fills in from the graph what the config leaves out, which may be everything. Each contradiction
// is an error whose advice shows the corrected lines.
void FitConfigToGraph(const ModelSummary& graph, ServingConfig& config, FileFindings& findings);

// Adds an error about onnxd.json unless its `columns`, if any, name those of one [N,F] input.
// `config` must have been through FitConfigToGraph.
void CheckColumns(const ServingConfig& config, std::vector<Finding>& findings);

}  // namespace onnxd
