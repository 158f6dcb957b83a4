// The executor: finds a plan and a frame for each run of a graph.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "engine/graph/subgraph.h"
#include "engine/runtime/frame.h"

namespace onnxd {

// Runs one compiled graph, which must outlive it. Thread-safe. It keeps the plans of recent input
// shapes, and the frames of finished runs for the next ones to lease. Both are freed when the
// memory budget runs short.
class Program final : public SubgraphRunner {
 public:
  class Lease;

  // With `packs_tokens`, the program also serves packed runs, and keeps plans for more shapes.
  explicit Program(const Graph& graph, bool packs_tokens = false);
  ~Program() override;

  std::unique_ptr<Session> Open(const RunEnvironment& environment) const override;

  const Graph& graph() const { return graph_; }
  std::span<const TokenMatMul> token_matmuls() const { return token_matmuls_; }

 private:
  // The thread grant, whether the run is packed, the inputs' shapes and the wanted outputs.
  using PlanKey = absl::InlinedVector<int64_t, 16>;
  struct CachedPlan {
    int64_t bytes() const { return reservation.bytes() + plan->folded_bytes; }

    std::shared_ptr<const Plan> plan;
    Reservation reservation;
    uint64_t last_use = 0;
  };
  struct IdleFrame {
    std::unique_ptr<Frame> frame;
    uint64_t last_use = 0;
  };

  // Returns the cached plan, or null. If `frame` is null, also moves an idle frame into it, if
  // there is one.
  std::shared_ptr<const Plan> Acquire(const PlanKey& key, std::unique_ptr<Frame>& frame) const;
  absl::StatusOr<std::shared_ptr<const Plan>> Cache(const PlanKey& key, Plan plan) const;
  void Return(std::unique_ptr<Frame> frame) const;
  bool IsCacheFull() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  CachedPlan TakeOldestPlan() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  int64_t IdleFrameBytes() const;
  int64_t PlanBytes() const;
  void FreeIdleFrames(int64_t bytes);
  void FreePlans(int64_t bytes);

  const Graph& graph_;
  const std::vector<TokenMatMul> token_matmuls_;
  // Never reserve memory while holding this mutex.
  mutable absl::Mutex mutex_;
  mutable absl::flat_hash_map<PlanKey, CachedPlan> plans_ ABSL_GUARDED_BY(mutex_);
  mutable int64_t plan_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // Counts the calls of Acquire. It is the logical clock for `last_use`.
  mutable uint64_t uses_ ABSL_GUARDED_BY(mutex_) = 0;
  // The most recently used frame comes last, and is leased first, since it may still be in the CPU
  // cache.
  mutable std::vector<IdleFrame> idle_frames_ ABSL_GUARDED_BY(mutex_);
  const Reclaimable reclaimable_frames_;
  const Reclaimable reclaimable_plans_;
};

// One thread's use of a Program, for any number of runs. It takes the program's mutex when the
// inputs' shapes change, and once at its end. Inputs have the kinds, types and known sizes that the
// graph was compiled for.
class Program::Lease final : public SubgraphRunner::Session {
 public:
  // `wanted` has a flag for each output of the graph, or is empty for all. Unwanted outputs come
  // back empty, and nodes that only they need do not run. The arguments must outlive the lease.
  Lease(const Program& program, const RunEnvironment& environment,
        std::span<const bool> wanted = {}, Profile* profile = nullptr)
      : program_(program), environment_(environment), wanted_(wanted), profile_(profile) {}
  ~Lease() override;

  absl::StatusOr<std::vector<Value>> Run(std::span<Value> own,
                                         std::span<const Value> captured) override;
  // Leaves the inputs as they are.
  absl::StatusOr<std::vector<Value>> Run(std::span<const Value> inputs) { return Run({}, inputs); }

  // The memory that a run on these inputs needs for its activations and scratch.
  absl::StatusOr<int64_t> ArenaBytes(std::span<const Value> inputs);

  // For RunPacked: the plan for one of its requests, and the memory for them all.
  absl::StatusOr<std::shared_ptr<const Plan>> PackedPlan(std::span<const Value> inputs);
  Frame& frame();

  int workers() const { return environment_.parallel.workers(); }

 private:
  absl::Status SelectPlan(std::span<const Value> inputs, bool packed = false);

  const Program& program_;
  const RunEnvironment& environment_;
  std::span<const bool> wanted_;
  Profile* profile_;
  PlanKey key_;
  std::shared_ptr<const Plan> plan_;
  std::unique_ptr<Frame> frame_;
};

}  // namespace onnxd
