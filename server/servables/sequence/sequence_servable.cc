#include "server/servables/sequence/sequence_servable.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/config/config_file.h"
#include "server/config/pipeline_config.h"
#include "server/servables/sequence_state.h"

namespace onnxd {
namespace {

// A start must leave this share of the budget free, and room for its own next request. Otherwise
// new sequences could fill the budget, so that none could go on, or even end.
constexpr int64_t kSpareShareOfBudget = 32;

std::string IdText(const SequenceId& id) {
  const auto* text = std::get_if<std::string>(&id);
  return text != nullptr ? Quoted(*text) : absl::StrCat(std::get<uint64_t>(id));
}

template <typename T>
absl::StatusOr<Tensor> Filled(Dims shape, const T& value) {
  return Tensor::Of<T>(shape, {&value, 1});
}

absl::StatusOr<Tensor> IdTensor(const ControlInput& control, const SequenceId& id, Dims shape) {
  if (const auto* text = std::get_if<std::string>(&id)) {
    if (control.dtype == DType::kString) return Filled(shape, *text);
  } else {
    const uint64_t number = std::get<uint64_t>(id);
    if (control.dtype == DType::kUint64) return Filled(shape, number);
    if (control.dtype == DType::kInt64) return Filled(shape, static_cast<int64_t>(number));
    if (control.dtype == DType::kUint32 && std::in_range<uint32_t>(number)) {
      return Filled(shape, static_cast<uint32_t>(number));
    }
    if (control.dtype == DType::kInt32 && std::in_range<int32_t>(static_cast<int64_t>(number))) {
      return Filled(shape, static_cast<int32_t>(number));
    }
  }
  return Invalid("sequence_id %s does not fit the control input %s, which is %s", IdText(id),
                 Quoted(control.name), ConfigTypeName(control.dtype));
}

absl::StatusOr<Tensor> ControlTensor(const ControlInput& control, const SequencePlace& place,
                                     Dims shape) {
  using enum ControlInput::Kind;
  if (control.kind == kId) return IdTensor(control, place.id, shape);
  const bool on = control.kind == kReady || (control.kind == kStart ? place.start : place.end);
  const double value = control.false_true[on ? 1 : 0];
  if (control.dtype == DType::kBool) return Filled(shape, value != 0);
  if (control.dtype == DType::kInt32) return Filled(shape, static_cast<int32_t>(value));
  return Filled(shape, static_cast<float>(value));
}

absl::Status CheckListed(std::string_view side, const std::vector<TensorConfig>& listed,
                         std::string_view name) {
  if (std::ranges::count(listed, name, &TensorConfig::name) > 0) return absl::OkStatus();
  const auto quote = [](std::string* out, const TensorConfig& each) { *out += Quoted(each.name); };
  return Invalid("expected an %s that the config lists (%s), but got %s", side,
                 absl::StrJoin(listed, ", ", quote), Quoted(name));
}

// Keeps the next states, and passes on the rest of the reply.
class StateSink final : public ReplySink {
 public:
  StateSink(const SequenceConfig& config, const SequencePlace& place,
            std::vector<std::string> hidden, std::unique_ptr<ReplySink> sink)
      : config_(config),
        state_(*place.state),
        starts_(place.start),
        ends_(place.end),
        hidden_(std::move(hidden)),
        sink_(std::move(sink)) {}

  void Finish(absl::StatusOr<InferResult> result) override {
    const absl::Status status = result.ok() ? KeepStates(result->outputs) : result.status();
    status.ok() ? sink_->Finish(std::move(result)) : sink_->Finish(status);
  }

 private:
  absl::Status KeepStates(std::vector<InferOutput>& outputs) {
    std::vector<Tensor> next;
    int64_t bytes = 0;
    for (const StateConfig& state : config_.states) {
      if (ends_) break;
      const auto output = std::ranges::find(outputs, state.output, &InferOutput::name);
      if (output == outputs.end()) return Invalid("state %s got no value", Quoted(state.output));
      // A view would keep the outputs of a whole batch for as long as this sequence is idle.
      ASSIGN_OR_RETURN(next.emplace_back(), output->tensor.Copy());
      bytes += next.back().byte_size();
    }
    if (starts_ && !ends_) {
      RETURN_IF_ERROR(At("no room for another sequence",
                         Reservation::Make(bytes + MemoryBudget() / kSpareShareOfBudget).status()));
    }
    std::erase_if(outputs, [&](const InferOutput& output) {
      return std::ranges::count(hidden_, output.name) > 0;
    });
    state_.tensors = std::move(next);
    state_.idle_limit = config_.idle_limit;
    return absl::OkStatus();
  }

  const SequenceConfig& config_;
  SequenceState& state_;
  const bool starts_;
  const bool ends_;
  // The state outputs that the client did not ask for.
  const std::vector<std::string> hidden_;
  const std::unique_ptr<ReplySink> sink_;
};

class SequenceServable final : public Servable {
 public:
  SequenceServable(std::string name, SequencePlan plan, std::shared_ptr<Servable> graph)
      : name_(std::move(name)),
        plan_(std::move(plan)),
        config_(*plan_.signature.sequence),
        graph_(std::move(graph)) {}

  const ServingConfig& signature() const override { return plan_.signature; }
  int64_t resident_bytes() const override { return graph_->resident_bytes(); }

  void Submit(InferRequest request, std::unique_ptr<ReplySink> sink) override {
    std::vector<std::string> hidden;
    absl::Status status = Check(request);
    if (status.ok()) status = AddInputs(request);
    if (status.ok()) status = AddOutputs(request.outputs, hidden);
    if (!status.ok()) return sink->Finish(status);
    sink =
        std::make_unique<StateSink>(config_, request.sequence, std::move(hidden), std::move(sink));
    graph_->Submit(std::move(request), std::move(sink));
  }

 private:
  bool batched() const { return plan_.signature.max_batch_size > 0; }

  // The messages about sequences have Triton's words, which clients match.
  absl::Status Check(const InferRequest& request) const {
    const SequencePlace& place = request.sequence;
    if (!place.has_id()) {
      return Invalid(
          "inference request to model '%s' must specify a non-zero or non-empty correlation ID "
          "(the parameter sequence_id)",
          name_);
    }
    for (const auto& [name, value] : request.inputs) {
      RETURN_IF_ERROR(CheckListed("input", signature().inputs, name));
      if (batched() && value.tensor().rank() > 0 && value.tensor().dim(0) > 1) {
        return Invalid(
            "inference request to model '%s' must specify batch-size 1 due to requirements of "
            "sequence batcher",
            name_);
      }
    }
    for (const RequestedOutput& output : request.outputs) {
      RETURN_IF_ERROR(CheckListed("output", signature().outputs, output.name));
    }
    if (place.state != nullptr) return absl::OkStatus();
    return Invalid(
        "inference request for sequence %s to model '%s' must specify the START flag on the first "
        "request of the sequence",
        IdText(place.id), name_);
  }

  absl::Status AddInputs(InferRequest& request) const {
    const Shape shape(batched() ? 2 : 1, 1);
    for (const ControlInput& control : config_.controls) {
      ASSIGN_OR_RETURN(Tensor tensor, ControlTensor(control, request.sequence, shape));
      request.inputs.push_back({control.name, std::move(tensor)});
    }
    const std::vector<Tensor>& kept = request.sequence.state->tensors;
    const std::vector<Tensor>& states = kept.empty() ? plan_.initial_states : kept;
    for (size_t i = 0; i < states.size(); ++i) {
      request.inputs.push_back({config_.states[i].input, states[i]});
    }
    return absl::OkStatus();
  }

  absl::Status AddOutputs(std::vector<RequestedOutput>& outputs,
                          std::vector<std::string>& hidden) const {
    if (outputs.empty()) {
      for (const TensorConfig& output : signature().outputs) outputs.push_back({output.name});
    }
    for (const StateConfig& state : config_.states) {
      const auto asked = std::ranges::find(outputs, state.output, &RequestedOutput::name);
      if (asked == outputs.end()) {
        outputs.push_back({hidden.emplace_back(state.output)});
      } else if (asked->classification > 0) {
        return Invalid("output %s is a state, so it cannot be classified", Quoted(state.output));
      }
    }
    return absl::OkStatus();
  }

  const std::string name_;
  const SequencePlan plan_;
  const SequenceConfig& config_;
  const std::shared_ptr<Servable> graph_;
};

}  // namespace

std::shared_ptr<Servable> MakeSequenceServable(std::string name, SequencePlan plan,
                                               std::shared_ptr<Servable> graph) {
  return std::make_shared<SequenceServable>(std::move(name), std::move(plan), std::move(graph));
}

}  // namespace onnxd
