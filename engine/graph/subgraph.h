#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/graph/graph.h"

namespace onnxd {

// The interface through which If, Loop and Scan run subgraphs. The runtime, a higher layer,
// implements it.
class SubgraphRunner {
 public:
  // Runs the graph any number of times, on one thread. It keeps its arena and its last plan, so the
  // iterations of a loop take no lock.
  class Session {
   public:
    virtual ~Session() = default;

    // The graph's inputs are `own` and then `captured`. It takes the values out of `own`, and may
    // overwrite those that nothing else shares. The outputs own their memory.
    virtual absl::StatusOr<std::vector<Value>> Run(std::span<Value> own,
                                                   std::span<const Value> captured) = 0;
  };

  virtual ~SubgraphRunner() = default;

  // `environment` must outlive the session. Thread-safe.
  virtual std::unique_ptr<Session> Open(const RunEnvironment& environment) const = 0;
};

// A graph in an attribute. It is self-contained: its inputs are its formal inputs, followed by the
// outer values that it reads. Outer constants are shared with it directly, and are not inputs.
class Subgraph {
 public:
  Graph graph;
  int captures = 0;
  // Set when the model is compiled.
  std::unique_ptr<SubgraphRunner> runner;

  int own_inputs() const { return static_cast<int>(graph.inputs.size()) - captures; }
  int num_outputs() const { return static_cast<int>(graph.outputs.size()); }
  const ValueInfo& output(int i) const { return graph.values[graph.outputs[i]]; }
};

}  // namespace onnxd
