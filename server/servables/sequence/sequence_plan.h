// Fits sequence_batching to a graph. The graph is served with the control inputs and the states as
// ordinary tensors, and the sequence servable hides those from clients.
#pragma once

#include <string>
#include <vector>

#include "engine/graph/report.h"
#include "server/servables/load_servable.h"

namespace onnxd {

struct SequencePlan {
  // What clients are shown.
  ServingConfig signature;
  // For each of the config's states: its value at the start, with the batch axis if there is one.
  std::vector<Tensor> initial_states;
};

// Takes the place of FitConfigToGraph and ReadLabels. Afterwards `source.config` is the graph's
// own config, which has the hidden tensors too.
SequencePlan PlanSequences(ServableSource& source, const ConfigDefaults& defaults, Report& report,
                           UsedFiles& files);

}  // namespace onnxd
