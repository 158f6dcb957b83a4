#include "engine/runtime/step_runner.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "engine/base/poison.h"
#include "engine/graph/evaluate.h"
#include "engine/graph/string_reservation.h"

namespace onnxd {

void StepRunner::Start(const Plan& plan, std::span<Value> inputs, std::span<std::byte> arena) {
  plan_ = &plan;
  arena_ = arena;
  slots_.resize(plan.infos.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    slots_[graph_.inputs[i]] = std::exchange(inputs[i], Value());
  }
}

void StepRunner::Place(ValueId id, std::byte* memory) {
  slots_[id] = Tensor::Borrow(plan_->infos[id].dtype, plan_->infos[id].shape, memory);
}

absl::Status StepRunner::Run(std::span<const Step> steps, const RunEnvironment& environment,
                             Profile* profile) {
  const absl::Cleanup unpoison = [this] { Unpoison(arena_.data(), std::ssize(arena_)); };
  for (const Step& step : steps) {
    RETURN_IF_ERROR(environment.control.Check());
    const auto start = profile ? RunControl::Clock::now() : RunControl::Clock::time_point();
    GatherOperands(step);
    RETURN_IF_ERROR(At(step.node->place, RunStep(step, environment)));
    if (profile) profile->push_back(Describe(step, RunControl::Clock::now() - start));
    Release(step);
  }
  return absl::OkStatus();
}

void StepRunner::Release(const Step& step) {
  for (const ValueId id : step.releases) slots_[id] = Value();
}

absl::StatusOr<std::vector<Value>> StepRunner::Finish(const absl::Status& status,
                                                      const RunControl& control) {
  // An interrupted kernel leaves its outputs half written, and may have failed on reading them.
  absl::Status failure = control.Check();
  if (failure.ok() || status.code() == failure.code()) failure = status;
  absl::StatusOr<std::vector<Value>> outputs = failure.ok() ? CollectOutputs() : failure;
  if (!outputs.ok()) {
    slots_.clear();
    return outputs;
  }
  for (const ValueId id : graph_.inputs) slots_[id] = Value();
  for (const ValueId id : graph_.outputs) slots_[id] = Value();
  return outputs;
}

absl::StatusOr<std::vector<Value>> StepRunner::CollectOutputs() const {
  std::vector<Value> outputs(plan_->outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (plan_->outputs[i] == kNoValue) continue;
    ASSIGN_OR_RETURN(outputs[i], Find(plan_->outputs[i])->Owned());
  }
  return outputs;
}

const Value* StepRunner::Find(ValueId id) const {
  if (id == kNoValue || plan_->storage[id] == Storage::kAbsent) return nullptr;
  return plan_->storage[id] == Storage::kConstant ? &plan_->constants[id] : &slots_[id];
}

void StepRunner::GatherOperands(const Step& step) {
  inputs_.clear();
  outputs_.clear();
  for (const ValueId id : step.node->inputs) inputs_.push_back(Find(id));
  for (const ValueId id : step.node->outputs) {
    outputs_.push_back(id == kNoValue ? nullptr : &slots_[id]);
  }
}

// For AddressSanitizer: a step may touch no part of the arena but its operands and its scratch.
void StepRunner::PoisonAllButOperands(const Step& step) const {
  if constexpr (!kCanPoison) return;
  Poison(arena_.data(), std::ssize(arena_));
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
const Tensor* StepRunner::InputToOverwrite(const Step& step, const ValueInfo& output) const {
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

absl::Status StepRunner::RunStep(const Step& step, const RunEnvironment& environment) {
  const Node& node = *step.node;
  if (std::string_view(node.op_type) == "Concat" &&
      plan_->storage[node.outputs[0]] == Storage::kHeap) {
    Unpoison(arena_.data(), std::ssize(arena_));
    if (Tensor grown = growing_.Append(node, inputs_)) {
      *outputs_[0] = std::move(grown);
      return absl::OkStatus();
    }
  }
  return step.deferred ? RunDeferred(step, environment) : RunPlanned(step, environment);
}

absl::Status StepRunner::RunPlanned(const Step& step, const RunEnvironment& environment) {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const ValueId id = step.node->outputs[i];
    if (id == kNoValue || plan_->storage[id] == Storage::kPacked) continue;
    const ValueInfo& info = plan_->infos[id];
    if (plan_->storage[id] == Storage::kArena) {
      *outputs_[i] = Tensor::Borrow(info.dtype, info.shape, arena_.data() + plan_->offsets[id]);
    } else if (plan_->storage[id] == Storage::kView) {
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

absl::Status StepRunner::RunDeferred(const Step& step, const RunEnvironment& environment) {
  declared_.clear();
  for (const ValueId id : step.node->inputs) {
    declared_.push_back(id == kNoValue ? nullptr : &plan_->infos[id]);
  }
  PoisonAllButOperands(step);
  RETURN_IF_ERROR(Evaluate(*step.node->op, inputs_, outputs_, environment, declared_));
  // Later kernels were prepared for the planned shapes, and would overrun any other.
  for (const ValueId id : step.node->outputs) {
    if (id == kNoValue || !plan_->infos[id].is_static()) continue;
    const Tensor& tensor = slots_[id].tensor();
    if (tensor.dtype() != plan_->infos[id].dtype || tensor.shape() != plan_->infos[id].shape) {
      return absl::InternalError(absl::StrCat("an output was planned as ",
                                              plan_->infos[id].ToString(), ", but came out as ",
                                              tensor.TypeString()));
    }
  }
  return absl::OkStatus();
}

StepProfile StepRunner::Describe(const Step& step, std::chrono::duration<double> time) const {
  std::vector<ValueInfo> infos;
  infos.reserve(step.node->inputs.size() + step.node->outputs.size());
  const auto info_of = [&](ValueId id) -> ValueInfo* {
    if (id == kNoValue) return nullptr;
    const Value* value = Find(id);
    return &infos.emplace_back(value && value->is_tensor() ? ValueInfo::Holding(*value)
                                                           : plan_->infos[id]);
  };
  std::vector<const ValueInfo*> inputs(step.node->inputs.size());
  std::vector<ValueInfo*> outputs(step.node->outputs.size());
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
