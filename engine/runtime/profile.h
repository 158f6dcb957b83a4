#pragma once

#include <string>
#include <vector>

namespace onnxd {

// One step of a run: a node after fusion. A subgraph counts towards the node that runs it.
struct StepProfile {
  std::string op_type;
  std::string place;
  // "float32[1,56,56,64]": the first output, in the layout in which it is computed.
  std::string output;
  double seconds = 0;
  double flops = 0;
  // The rewrite rules that made the step, or removed a node just before it: "fuse-activation".
  std::vector<std::string> rewrites;
};

using Profile = std::vector<StepProfile>;

}  // namespace onnxd
