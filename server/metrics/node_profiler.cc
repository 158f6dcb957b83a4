#include "server/metrics/node_profiler.h"

#include <algorithm>
#include <functional>

namespace onnxd {

void NodeProfiler::Start() {
  const absl::MutexLock lock(mutex_);
  nodes_.clear();
  runs_ = 0;
  end_ = Clock::now() + kMaxTime;
  runs_left_ = kMaxRuns;
}

Recording NodeProfiler::Read() const {
  Recording recording;
  {
    const absl::MutexLock lock(mutex_);
    recording.in_progress = runs_left_ > 0 && Clock::now() < end_;
    recording.runs = runs_;
    for (const auto& [key, node] : nodes_) recording.nodes.push_back(node);
  }
  std::ranges::stable_sort(recording.nodes, std::greater(),
                           [](const NodeTotals& node) { return node.sum.seconds; });
  return recording;
}

bool NodeProfiler::ClaimRun() {
  const absl::MutexLock lock(mutex_);
  if (Clock::now() >= end_) runs_left_ = 0;
  if (runs_left_ <= 0) return false;
  --runs_left_;
  return true;
}

void NodeProfiler::Add(Profile steps) {
  // A decoder with no encoder starts a sequence without running anything.
  if (steps.empty()) return;
  const absl::MutexLock lock(mutex_);
  ++runs_;
  for (StepProfile& step : steps) {
    NodeTotals& node = nodes_[{step.place, step.op_type}];
    step.seconds += node.sum.seconds;
    step.flops += node.sum.flops;
    node.sum = std::move(step);
    ++node.calls;
  }
}

}  // namespace onnxd
