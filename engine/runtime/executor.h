// The executor.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/base/memory.h"
#include "engine/graph/subgraph.h"
#include "engine/runtime/plan.h"
#include "engine/runtime/profile.h"

namespace onnxd {

// Runs one compiled graph, which must outlive it. Thread-safe. It keeps the plans of recent input
// shapes, and the arenas of finished runs for the next ones to lease; both are given up when the
// memory budget runs short.
class Program final : public SubgraphRunner {
 public:
  explicit Program(const Graph& graph);
  ~Program() override;

  // The inputs have the kinds, types and known sizes that the graph was compiled for.
  absl::StatusOr<std::vector<Value>> Run(std::span<const Value> inputs,
                                         const RunEnvironment& environment) const override {
    return Run(inputs, environment, nullptr);
  }
  absl::StatusOr<std::vector<Value>> Run(std::span<const Value> inputs,
                                         const RunEnvironment& environment, Profile* profile) const;

  // The memory that a run on these inputs needs between its nodes.
  absl::StatusOr<int64_t> ArenaBytes(std::span<const Value> inputs,
                                     const RunEnvironment& environment) const;

 private:
  class Frame;
  using PlanKey = absl::InlinedVector<int64_t, 16>;
  struct CachedPlan {
    std::shared_ptr<const Plan> plan;
    Reservation reservation;
    uint64_t last_use = 0;
  };

  absl::StatusOr<std::shared_ptr<const Plan>> PlanFor(std::span<const Value> inputs,
                                                      const RunEnvironment& environment) const;
  std::unique_ptr<Frame> LeaseFrame() const;
  void DropCaches();

  const Graph& graph_;
  // Guards the three below. No memory is reserved while it is held.
  mutable std::mutex mutex_;
  mutable absl::flat_hash_map<PlanKey, CachedPlan> plans_;
  mutable uint64_t uses_ = 0;
  mutable std::vector<std::unique_ptr<Frame>> idle_frames_;
  const Reclaimable reclaimable_;
};

}  // namespace onnxd
