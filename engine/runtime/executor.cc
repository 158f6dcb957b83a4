#include "engine/runtime/executor.h"

#include <algorithm>

namespace onnxd {
namespace {

constexpr size_t kMostPlans = 64;
// Requests that are packed come in many lengths, and each length needs a plan. So such a model may
// keep more plans, within both of these limits.
constexpr size_t kMostPackedPlans = 1024;
constexpr int64_t kMostPackedPlanBytes = 32 << 20;
// A burst of requests leaves one frame per request. Frames that go unused for this many runs are
// freed.
constexpr uint64_t kMostUsesIdle = 1024;

int64_t BookkeepingBytes(const Plan& plan) {
  return static_cast<int64_t>(plan.steps.size() * 2 * sizeof(Step) +
                              plan.infos.size() * (sizeof(ValueInfo) + sizeof(Value)));
}

}  // namespace

Program::Program(const Graph& graph, bool packs_tokens)
    : graph_(graph),
      token_matmuls_(packs_tokens ? FindTokenMatMuls(graph) : std::vector<TokenMatMul>()),
      reclaimable_frames_(
          Reclaimable::Cost::kLow, [this] { return IdleFrameBytes(); },
          [this](int64_t bytes) { FreeIdleFrames(bytes); }),
      reclaimable_plans_(
          Reclaimable::Cost::kHigh, [this] { return PlanBytes(); },
          [this](int64_t bytes) { FreePlans(bytes); }) {}

Program::~Program() = default;

std::unique_ptr<SubgraphRunner::Session> Program::Open(const RunEnvironment& environment) const {
  return std::make_unique<Lease>(*this, environment);
}

std::shared_ptr<const Plan> Program::Acquire(const PlanKey& key,
                                             std::unique_ptr<Frame>& frame) const {
  const absl::MutexLock lock(mutex_);
  ++uses_;
  if (frame == nullptr && !idle_frames_.empty()) {
    frame = std::move(idle_frames_.back().frame);
    idle_frames_.pop_back();
  }
  const auto found = plans_.find(key);
  if (found == plans_.end()) return nullptr;
  found->second.last_use = uses_;
  return found->second.plan;
}

absl::StatusOr<std::shared_ptr<const Plan>> Program::Cache(const PlanKey& key, Plan plan) const {
  ASSIGN_OR_RETURN(Reservation reservation, Reservation::Make(BookkeepingBytes(plan)));
  auto shared = std::make_shared<const Plan>(std::move(plan));
  absl::InlinedVector<CachedPlan, 1> evicted;  // Destroyed after the lock is released.
  const absl::MutexLock lock(mutex_);
  // Runs that started together have each made this plan, and all use the first one.
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second.plan;
  while (IsCacheFull()) evicted.push_back(TakeOldestPlan());
  plan_bytes_ += (plans_[key] = {shared, std::move(reservation), uses_}).bytes();
  return shared;
}

bool Program::IsCacheFull() const {
  if (plans_.size() < kMostPlans) return false;
  return token_matmuls_.empty() || plans_.size() >= kMostPackedPlans ||
         plan_bytes_ >= kMostPackedPlanBytes;
}

Program::CachedPlan Program::TakeOldestPlan() const {
  const auto oldest =
      std::ranges::min_element(plans_, {}, [](const auto& entry) { return entry.second.last_use; });
  plan_bytes_ -= oldest->second.bytes();
  return std::move(plans_.extract(oldest).mapped());
}

void Program::Return(std::unique_ptr<Frame> frame) const {
  std::unique_ptr<Frame> stale;  // Destroyed after the lock is released.
  const absl::MutexLock lock(mutex_);
  if (!idle_frames_.empty() && uses_ - idle_frames_.front().last_use > kMostUsesIdle) {
    stale = std::move(idle_frames_.front().frame);
    idle_frames_.erase(idle_frames_.begin());
  }
  idle_frames_.push_back({std::move(frame), uses_});
}

int64_t Program::IdleFrameBytes() const {
  const absl::MutexLock lock(mutex_);
  int64_t bytes = 0;
  for (const IdleFrame& idle : idle_frames_) bytes += idle.frame->bytes();
  return bytes;
}

int64_t Program::PlanBytes() const {
  const absl::MutexLock lock(mutex_);
  return plan_bytes_;
}

void Program::FreeIdleFrames(int64_t bytes) {
  const absl::MutexLock lock(mutex_);
  auto kept = idle_frames_.begin();
  for (; bytes > 0 && kept != idle_frames_.end(); ++kept) bytes -= kept->frame->bytes();
  idle_frames_.erase(idle_frames_.begin(), kept);
}

void Program::FreePlans(int64_t bytes) {
  const absl::MutexLock lock(mutex_);
  // Folded constants may be shared with the graph or a run, so only the plan's reservation is
  // certain to be freed.
  while (bytes > 0 && !plans_.empty()) bytes -= TakeOldestPlan().reservation.bytes();
}

Program::Lease::~Lease() {
  // During an exception the frame may still hold values, and the system is short of memory anyway.
  if (frame_ == nullptr || std::uncaught_exceptions() > 0) return;
  try {
    program_.Return(std::move(frame_));
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the frame is freed instead.
  }
}

absl::StatusOr<std::vector<Value>> Program::Lease::Run(std::span<Value> own,
                                                       std::span<const Value> captured) {
  absl::InlinedVector<Value, 8> inputs;
  inputs.reserve(own.size() + captured.size());
  for (Value& value : own) inputs.push_back(std::exchange(value, Value()));
  inputs.insert(inputs.end(), captured.begin(), captured.end());
  RETURN_IF_ERROR(SelectPlan(inputs));
  return frame().Run(*plan_, inputs, environment_, profile_);
}

absl::StatusOr<std::shared_ptr<const Plan>> Program::Lease::PackedPlan(
    std::span<const Value> inputs) {
  RETURN_IF_ERROR(SelectPlan(inputs, /*packed=*/true));
  return plan_;
}

Frame& Program::Lease::frame() {
  if (frame_ == nullptr) frame_ = std::make_unique<Frame>(program_.graph_);
  return *frame_;
}

absl::StatusOr<int64_t> Program::Lease::ArenaBytes(std::span<const Value> inputs) {
  RETURN_IF_ERROR(SelectPlan(inputs));
  return plan_->arena_bytes;
}

absl::Status Program::Lease::SelectPlan(std::span<const Value> inputs, bool packed) {
  const Graph& graph = program_.graph_;
  PlanKey key = {workers(), packed ? 1 : 0};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ValueInfo& info = graph.values[graph.inputs[i]];
    if (!info.is_tensor()) continue;
    const Tensor& tensor = inputs[i].tensor();
    if (tensor.dtype() != info.dtype) {
      return Invalid("input %d must be %s, but is %s", i, info.ToString(),
                     tensor ? tensor.TypeString() : "not a tensor");
    }
    key.push_back(tensor.rank());
    key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
  }
  for (int64_t i = 0; i < std::ssize(wanted_); ++i) {
    if (!wanted_[i]) key.push_back(i);
  }
  if (plan_ != nullptr && key == key_) return absl::OkStatus();

  key_ = std::move(key);
  plan_ = program_.Acquire(key_, frame_);
  if (plan_ != nullptr) return absl::OkStatus();
  const auto shared = packed ? program_.token_matmuls() : std::span<const TokenMatMul>();
  ASSIGN_OR_RETURN(Plan plan, MakePlan(graph, inputs, wanted_, shared, environment_));
  ASSIGN_OR_RETURN(plan_, program_.Cache(key_, std::move(plan)));
  return absl::OkStatus();
}

}  // namespace onnxd
