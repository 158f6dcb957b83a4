// An ensemble's steps as a graph, with its tensors numbered.
#pragma once

#include <string>
#include <vector>

#include "server/config/pipeline_config.h"

namespace onnxd {

struct Wiring {
  // One entry of an input_map or output_map.
  struct Port {
    // The member's name for the tensor.
    std::string name;
    int tensor = 0;
  };
  struct Step {
    std::vector<Port> inputs;
    std::vector<Port> outputs;
  };
  struct Wire {
    static constexpr int kNobody = -1;
    static constexpr int kClient = -2;

    std::string name;
    // A step, or one of the constants above.
    int writer = kNobody;
    // A step is listed once for each port by which it reads the tensor.
    std::vector<int> readers;
  };

  // In the config's order.
  std::vector<Step> steps;
  std::vector<Wire> tensors;
  // The tensor of each of the config's inputs and outputs.
  std::vector<int> inputs;
  std::vector<int> outputs;
};

// Adds an error for each tensor that is unknown, unused or written twice, and for each cycle.
Wiring WireSteps(const ServingConfig& config, FileFindings& findings);

// `step 2 (model "resnet")`.
std::string StepName(const EnsembleConfig& ensemble, int step);

}  // namespace onnxd
