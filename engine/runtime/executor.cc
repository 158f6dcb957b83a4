#include "engine/runtime/executor.h"

#include <chrono>

#include "absl/strings/str_cat.h"
#include "engine/base/poison.h"
#include "engine/graph/evaluate.h"
#include "engine/graph/string_reservation.h"

namespace onnxd {
namespace {

constexpr size_t kMostPlans = 64;

int64_t BookkeepingBytes(const Plan& plan) {
  return static_cast<int64_t>(plan.steps.size() * 2 * sizeof(Step) +
                              plan.infos.size() * (sizeof(ValueInfo) + sizeof(Value)));
}

}  // namespace

// The memory of one run.
class Program::Frame {
 public:
  absl::StatusOr<std::vector<Value>> Run(const Graph& graph, const Plan& plan,
                                         std::span<const Value> inputs,
                                         const RunEnvironment& environment, Profile* profile) {
    RETURN_IF_ERROR(FitArena(plan.arena_bytes));
    const SpareBlocks::Use use(spares_);
    slots_.resize(plan.infos.size());
    for (size_t i = 0; i < inputs.size(); ++i) slots_[graph.inputs[i]] = inputs[i];

    for (const Step& step : plan.steps) {
      RETURN_IF_ERROR(environment.control.Check());
      const auto start = profile ? RunControl::Clock::now() : RunControl::Clock::time_point();
      GatherOperands(plan, step);
      RETURN_IF_ERROR(At(step.node->place, step.deferred ? RunDeferred(plan, step, environment)
                                                         : RunPlanned(plan, step, environment)));
      if (profile) profile->push_back(Describe(plan, step, RunControl::Clock::now() - start));
      for (const ValueId id : step.releases) slots_[id] = Value();
    }
    // An interrupted kernel may have left its outputs half written.
    RETURN_IF_ERROR(environment.control.Check());

    Unpoison(arena_.data(), arena_.size());
    std::vector<Value> outputs(graph.outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      ASSIGN_OR_RETURN(outputs[i], Find(plan, graph.outputs[i])->Owned());
    }
    for (const ValueId id : graph.inputs) slots_[id] = Value();
    for (const ValueId id : graph.outputs) slots_[id] = Value();
    return outputs;
  }

  void ForgetValues() { slots_.clear(); }

 private:
  absl::Status FitArena(int64_t bytes) {
    // One outsized request should not pin its arena for good.
    constexpr int64_t kAlwaysKept = 64 << 20;
    if (bytes <= arena_.size() &&
        arena_.size() <= std::max(kAlwaysKept, 8 * std::min(bytes, kMaxElements))) {
      return absl::OkStatus();
    }
    arena_ = Buffer();
    absl::StatusOr<Buffer> arena = Buffer::Allocate(bytes);
    if (!arena.ok()) return At("the values between the nodes", arena.status());
    arena_ = *std::move(arena);
    return absl::OkStatus();
  }

  const Value* Find(const Plan& plan, ValueId id) const {
    if (id == kNoValue || plan.storage[id] == Storage::kAbsent) return nullptr;
    return plan.storage[id] == Storage::kConstant ? &plan.constants[id] : &slots_[id];
  }

  void GatherOperands(const Plan& plan, const Step& step) {
    inputs_.clear();
    outputs_.clear();
    for (const ValueId id : step.node->inputs) inputs_.push_back(Find(plan, id));
    for (const ValueId id : step.node->outputs) {
      outputs_.push_back(id == kNoValue ? nullptr : &slots_[id]);
    }
  }

  // For AddressSanitizer: a step may touch no part of the arena but its operands and its scratch.
  void PoisonAllButOperands(const Step& step) const {
    if constexpr (!kCanPoison) return;
    Poison(arena_.data(), arena_.size());
    Unpoison(arena_.data() + step.scratch_offset, step.kernel.scratch_bytes);
    const auto open = [](const Value* value) {
      if (value == nullptr || !value->is_tensor() || value->tensor().owns_elements()) return;
      Unpoison(value->tensor().data(), value->tensor().byte_size());
    };
    std::ranges::for_each(inputs_, open);
    if (!step.deferred) std::ranges::for_each(outputs_, open);
  }

  absl::Status RunPlanned(const Plan& plan, const Step& step, const RunEnvironment& environment) {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const ValueId id = step.node->outputs[i];
      if (id == kNoValue) continue;
      const ValueInfo& info = plan.infos[id];
      if (plan.storage[id] == Storage::kArena) {
        *outputs_[i] = Tensor::Borrow(info.dtype, info.shape, arena_.data() + plan.offsets[id]);
      } else if (plan.storage[id] == Storage::kView) {
        *outputs_[i] = inputs_[0]->tensor().View(info.shape, step.kernel.view_starts[i]);
      } else {
        ASSIGN_OR_RETURN(*outputs_[i], Tensor::Allocate(info.dtype, info.shape));
      }
    }
    if (!step.kernel.run) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Reservation room, ReserveStringOutputs(inputs_, outputs_));
    PoisonAllButOperands(step);
    RunContext run(inputs_, outputs_, arena_.data() + step.scratch_offset, environment);
    return step.kernel.run(run);
  }

  absl::Status RunDeferred(const Plan& plan, const Step& step, const RunEnvironment& environment) {
    declared_.clear();
    for (const ValueId id : step.node->inputs) {
      declared_.push_back(id == kNoValue ? nullptr : &plan.infos[id]);
    }
    PoisonAllButOperands(step);
    RETURN_IF_ERROR(Evaluate(*step.node->op, inputs_, outputs_, environment, declared_));
    // Later kernels were prepared for the planned shapes, and would overrun any other.
    for (const ValueId id : step.node->outputs) {
      if (id == kNoValue || !plan.infos[id].is_static()) continue;
      const Tensor& tensor = slots_[id].tensor();
      if (tensor.dtype() != plan.infos[id].dtype || tensor.shape() != plan.infos[id].shape) {
        return absl::InternalError(absl::StrCat("an output was planned as ",
                                                plan.infos[id].ToString(), ", but came out as ",
                                                tensor.TypeString()));
      }
    }
    return absl::OkStatus();
  }

  StepProfile Describe(const Plan& plan, const Step& step,
                       std::chrono::duration<double> time) const {
    std::vector<ValueInfo> infos;
    infos.reserve(inputs_.size() + outputs_.size());
    const auto info_of = [&](ValueId id) -> ValueInfo* {
      if (id == kNoValue) return nullptr;
      const Value* value = Find(plan, id);
      return &infos.emplace_back(value && value->is_tensor() ? ValueInfo::Holding(*value)
                                                             : plan.infos[id]);
    };
    std::vector<const ValueInfo*> inputs(inputs_.size());
    std::vector<ValueInfo*> outputs(outputs_.size());
    std::ranges::transform(step.node->inputs, inputs.begin(), info_of);
    std::ranges::transform(step.node->outputs, outputs.begin(), info_of);
    const bool computes = step.deferred || step.kernel.run;
    return {.op_type = step.node->op_type,
            .place = step.node->place,
            .output = outputs[0] ? outputs[0]->ToString() : "",
            .seconds = time.count(),
            .flops = computes ? step.node->op->Flops({inputs, outputs}) : 0};
  }

  Buffer arena_;
  std::vector<Value> slots_;
  // The current step's operands. They are members so that a warm run allocates nothing for them.
  std::vector<const Value*> inputs_;
  std::vector<Value*> outputs_;
  std::vector<const ValueInfo*> declared_;
  // For the values whose shapes depend on data, which have no place in the arena.
  SpareBlocks spares_;
};

Program::Program(const Graph& graph)
    : graph_(graph),
      reclaimable_([](void* self) { static_cast<Program*>(self)->DropCaches(); }, this) {}

Program::~Program() = default;

absl::StatusOr<std::vector<Value>> Program::Run(std::span<const Value> inputs,
                                                const RunEnvironment& environment,
                                                Profile* profile) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Plan> plan, PlanFor(inputs, environment));
  std::unique_ptr<Frame> frame = LeaseFrame();
  absl::StatusOr<std::vector<Value>> outputs =
      frame->Run(graph_, *plan, inputs, environment, profile);
  if (!outputs.ok()) frame->ForgetValues();
  const std::lock_guard lock(mutex_);
  idle_frames_.push_back(std::move(frame));
  return outputs;
}

absl::StatusOr<int64_t> Program::ArenaBytes(std::span<const Value> inputs,
                                            const RunEnvironment& environment) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Plan> plan, PlanFor(inputs, environment));
  return plan->arena_bytes;
}

absl::StatusOr<std::shared_ptr<const Plan>> Program::PlanFor(
    std::span<const Value> inputs, const RunEnvironment& environment) const {
  PlanKey key = {environment.parallel.workers()};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ValueInfo& info = graph_.values[graph_.inputs[i]];
    if (!info.is_tensor()) continue;
    const Tensor& tensor = inputs[i].tensor();
    if (tensor.dtype() != info.dtype) {
      return Invalid("input %d must be %s, but is %s", i, info.ToString(),
                     tensor ? tensor.TypeString() : "not a tensor");
    }
    key.push_back(tensor.rank());
    key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
  }
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = plans_.find(key); found != plans_.end()) {
      found->second.last_use = ++uses_;
      return found->second.plan;
    }
  }

  ASSIGN_OR_RETURN(Plan made, MakePlan(graph_, inputs, environment));
  ASSIGN_OR_RETURN(Reservation reservation, Reservation::Make(BookkeepingBytes(made)));
  auto plan = std::make_shared<const Plan>(std::move(made));
  CachedPlan evicted;  // Destroyed after the lock is released.
  const std::lock_guard lock(mutex_);
  if (plans_.size() >= kMostPlans) {
    const auto oldest = std::ranges::min_element(
        plans_, {}, [](const auto& entry) { return entry.second.last_use; });
    evicted = std::move(oldest->second);
    plans_.erase(oldest);
  }
  plans_[key] = {plan, std::move(reservation), ++uses_};
  return plan;
}

std::unique_ptr<Program::Frame> Program::LeaseFrame() const {
  const std::lock_guard lock(mutex_);
  if (idle_frames_.empty()) return std::make_unique<Frame>();
  std::unique_ptr<Frame> frame = std::move(idle_frames_.back());
  idle_frames_.pop_back();
  return frame;
}

void Program::DropCaches() {
  const std::lock_guard lock(mutex_);
  idle_frames_.clear();
  plans_.clear();
}

}  // namespace onnxd
