#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/base/memory.h"
#include "engine/runtime/step_runner.h"

namespace onnxd {

// The memory of one run: its arena and its values. It serves one run after another, of any plan of
// its graph.
class Frame {
 public:
  explicit Frame(const Graph& graph) : runner_(graph) {}

  // Takes the values out of `inputs`. Outputs that the plan leaves out are empty.
  absl::StatusOr<std::vector<Value>> Run(const Plan& plan, std::span<Value> inputs,
                                         const RunEnvironment& environment, Profile* profile);

  // Returns an arena of at least `bytes`, which is valid until the next call or run.
  absl::StatusOr<std::span<std::byte>> FitArena(int64_t bytes);
  SpareBlocks& spares() { return spares_; }

  // The memory that the frame holds between runs.
  int64_t bytes() const { return arena_.size() + spares_.bytes(); }

 private:
  Buffer arena_;
  StepRunner runner_;
  // Reusable blocks for values with data-dependent shapes, which have no place in the arena.
  SpareBlocks spares_;
};

}  // namespace onnxd
