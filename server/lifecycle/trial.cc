#include "server/lifecycle/trial.h"

#include <algorithm>

#include "server/servables/graph/samples.h"

namespace onnxd {
namespace {

void Count(const TimedAnswer& answer, TrialTotals::Side& side) {
  ++(answer.outputs.ok() ? side.successes : side.failures);
  if (answer.outputs.ok()) side.time += answer.time;
}

// How each output of `active` that differs in `shadow` does, by name.
std::map<std::string, std::string> Differences(const std::vector<InferOutput>& active,
                                               const std::vector<InferOutput>& shadow) {
  std::map<std::string, std::string> differences;
  for (const InferOutput& expected : active) {
    const auto got = std::ranges::find(shadow, expected.name, &InferOutput::name);
    if (got == shadow.end()) {
      differences[expected.name] = "the model does not give it";
    } else if (const absl::Status same = CompareOutput(expected.tensor, got->tensor); !same.ok()) {
      differences[expected.name] = same.message();
    }
  }
  return differences;
}

}  // namespace

Trial::Baseline::Baseline(std::shared_ptr<ModelStats> stats)
    : stats(std::move(stats)), start(this->stats->Totals()) {}

TrialTotals::Side Trial::Baseline::Since(int64_t version) const {
  const ModelTotals now = stats->Totals();
  return {.version = version,
          .successes = now.successes - start.successes,
          .failures = now.failures - start.failures,
          .time = now.request_time.sum - start.request_time.sum};
}

Trial::Trial(const TrialPlan& plan, int64_t active, std::shared_ptr<ModelStats> active_stats,
             std::shared_ptr<ModelStats> candidate_stats)
    : plan_(plan),
      active_(active),
      active_baseline_(std::move(active_stats)),
      candidate_baseline_(std::move(candidate_stats)),
      totals_{.active = {.version = active}, .candidate = {.version = plan.version}} {}

bool Trial::TakesNext() {
  const uint64_t position = requests_.fetch_add(1, std::memory_order_relaxed) % 100;
  return (position + 1) * plan_.percent / 100 > position * plan_.percent / 100;
}

void Trial::Compare(const TimedAnswer& active, const TimedAnswer& shadow) {
  std::map<std::string, std::string> differences;
  if (active.outputs.ok() && shadow.outputs.ok()) {
    differences = Differences(*active.outputs, *shadow.outputs);
  }
  const absl::MutexLock lock(mutex_);
  Count(active, totals_.active);
  Count(shadow, totals_.candidate);
  if (active.outputs.ok() && !shadow.outputs.ok()) {
    totals_.last_error = shadow.outputs.status().message();
  }
  if (!differences.empty()) ++totals_.mismatches;
  for (auto& [name, how] : differences) {
    TrialTotals::Mismatch& mismatch = totals_.outputs[name];
    ++mismatch.count;
    mismatch.example = std::move(how);
  }
}

void Trial::CountDropped() {
  const absl::MutexLock lock(mutex_);
  ++totals_.dropped;
}

TrialTotals Trial::Totals() const {
  if (plan_.kind == TrialPlan::Kind::kCanary) {
    return {.percent = plan_.percent,
            .active = active_baseline_.Since(active_),
            .candidate = candidate_baseline_.Since(plan_.version)};
  }
  const absl::MutexLock lock(mutex_);
  return totals_;
}

std::shared_ptr<Trial> TrialSwitch::Get() const {
  if (!on()) return nullptr;
  const absl::MutexLock lock(mutex_);
  return trial_;
}

void TrialSwitch::Set(std::shared_ptr<Trial> trial) {
  const absl::MutexLock lock(mutex_);
  trial_.swap(trial);
  on_ = trial_ != nullptr;
}

}  // namespace onnxd
