#include "engine/runtime/frame.h"

#include "absl/strings/str_cat.h"
#include "engine/base/poison.h"
#include "engine/graph/evaluate.h"
#include "engine/graph/string_reservation.h"

namespace onnxd {

absl::StatusOr<std::vector<Value>> Frame::Run(const Plan& plan, std::span<Value> inputs,
                                              const RunEnvironment& environment, Profile* profile) {
  RETURN_IF_ERROR(FitArena(plan.arena_bytes));
  const SpareBlocks::Use use(spares_);
  slots_.resize(plan.infos.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    slots_[graph_.inputs[i]] = std::exchange(inputs[i], Value());
  }
  const absl::Status status = RunSteps(plan, environment, profile);
  Unpoison(arena_.data(), arena_.size());
  // An interrupted kernel leaves its outputs half written, and may have failed on reading them.
  absl::Status failure = environment.control.Check();
  if (failure.ok() || status.code() == failure.code()) failure = status;
  absl::StatusOr<std::vector<Value>> outputs = failure.ok() ? CollectOutputs(plan) : failure;
  if (!outputs.ok()) {
    slots_.clear();
    return outputs;
  }
  for (const ValueId id : graph_.inputs) slots_[id] = Value();
  for (const ValueId id : graph_.outputs) slots_[id] = Value();
  return outputs;
}

absl::Status Frame::FitArena(int64_t bytes) {
  // One outsized request should not pin its arena for good.
  constexpr int64_t kAlwaysKept = 64 << 20;
  if (bytes <= arena_.size() &&
      arena_.size() <= std::max(kAlwaysKept, 8 * std::min(bytes, kMaxElements))) {
    return absl::OkStatus();
  }
  arena_ = Buffer();
  absl::StatusOr<Buffer> arena = Buffer::Allocate(bytes);
  if (!arena.ok()) return At("the activations", arena.status());
  arena_ = *std::move(arena);
  return absl::OkStatus();
}

absl::Status Frame::RunSteps(const Plan& plan, const RunEnvironment& environment,
                             Profile* profile) {
  for (const Step& step : plan.steps) {
    RETURN_IF_ERROR(environment.control.Check());
    const auto start = profile ? RunControl::Clock::now() : RunControl::Clock::time_point();
    GatherOperands(plan, step);
    RETURN_IF_ERROR(At(step.node->place, step.deferred ? RunDeferred(plan, step, environment)
                                                       : RunPlanned(plan, step, environment)));
    if (profile) profile->push_back(Describe(plan, step, RunControl::Clock::now() - start));
    for (const ValueId id : step.releases) slots_[id] = Value();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Value>> Frame::CollectOutputs(const Plan& plan) const {
  std::vector<Value> outputs(plan.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (plan.outputs[i] == kNoValue) continue;
    ASSIGN_OR_RETURN(outputs[i], Find(plan, plan.outputs[i])->Owned());
  }
  return outputs;
}

const Value* Frame::Find(const Plan& plan, ValueId id) const {
  if (id == kNoValue || plan.storage[id] == Storage::kAbsent) return nullptr;
  return plan.storage[id] == Storage::kConstant ? &plan.constants[id] : &slots_[id];
}

void Frame::GatherOperands(const Plan& plan, const Step& step) {
  inputs_.clear();
  outputs_.clear();
  for (const ValueId id : step.node->inputs) inputs_.push_back(Find(plan, id));
  for (const ValueId id : step.node->outputs) {
    outputs_.push_back(id == kNoValue ? nullptr : &slots_[id]);
  }
}

// For AddressSanitizer: a step may touch no part of the arena but its operands and its scratch.
void Frame::PoisonAllButOperands(const Step& step) const {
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

// A heap input that output 0 can take over, or null. Only the run can tell whether a heap value is
// shared. This lets a loop update one row of a carried value without copying all the others.
const Tensor* Frame::InputToOverwrite(const Step& step, const ValueInfo& output) const {
  if (output.dtype == DType::kString) return nullptr;
  const ValueIds& ids = step.node->inputs;
  for (size_t i = 0; i < std::min<size_t>(ids.size(), 32); ++i) {
    if ((step.kernel.overwritable_inputs >> i & 1) == 0 || inputs_[i] == nullptr) continue;
    const Tensor& input = inputs_[i]->tensor();
    if (input.is_sole_owner() && input.dtype() == output.dtype && input.size() == output.size() &&
        std::ranges::count(step.releases, ids[i]) > 0 && std::ranges::count(ids, ids[i]) == 1) {
      return &input;
    }
  }
  return nullptr;
}

absl::Status Frame::RunPlanned(const Plan& plan, const Step& step,
                               const RunEnvironment& environment) {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const ValueId id = step.node->outputs[i];
    if (id == kNoValue) continue;
    const ValueInfo& info = plan.infos[id];
    if (plan.storage[id] == Storage::kArena) {
      *outputs_[i] = Tensor::Borrow(info.dtype, info.shape, arena_.data() + plan.offsets[id]);
    } else if (plan.storage[id] == Storage::kView) {
      *outputs_[i] = inputs_[0]->tensor().View(info.shape, step.kernel.view_starts[i]);
    } else if (const Tensor* input = i == 0 ? InputToOverwrite(step, info) : nullptr) {
      *outputs_[i] = input->View(info.shape);
    } else {
      ASSIGN_OR_RETURN(*outputs_[i], Tensor::Allocate(info.dtype, info.shape));
    }
  }
  if (!step.kernel.run) return absl::OkStatus();
  PoisonAllButOperands(step);
  return RunCountingStrings(step.kernel, inputs_, outputs_, arena_.data() + step.scratch_offset,
                            environment);
}

absl::Status Frame::RunDeferred(const Plan& plan, const Step& step,
                                const RunEnvironment& environment) {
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

StepProfile Frame::Describe(const Plan& plan, const Step& step,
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
          .flops = computes ? step.node->op->Flops({inputs, outputs}) : 0,
          .rewrites = {step.node->rewrites.begin(), step.node->rewrites.end()}};
}

}  // namespace onnxd
