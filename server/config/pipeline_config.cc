#include "server/config/pipeline_config.h"

#include <algorithm>
#include <set>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "model_config.pb.h"
#include "server/config/config_file.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

using Sequences = inference::ModelSequenceBatching;

constexpr int kMaxSteps = 1024;
constexpr uint64_t kDefaultIdleMicroseconds = 1'000'000;

absl::StatusOr<EnsembleStep> ReadStep(const inference::ModelEnsembling::Step& step) {
  RETURN_IF_ERROR(At("model_name", CheckModelName(step.model_name())));
  if (step.model_version() < 1 && step.model_version() != -1) {
    return Invalid("model_version is %d; expected a version, or -1 for the active one",
                   step.model_version());
  }
  if (!step.model_namespace().empty()) return Invalid("model_namespace must be empty");
  if (step.input_map().empty() || step.output_map().empty()) {
    return Invalid("expected both an input_map and an output_map");
  }
  return EnsembleStep{.model = step.model_name(),
                      .version = std::max<int64_t>(step.model_version(), 0),
                      .inputs = {step.input_map().begin(), step.input_map().end()},
                      .outputs = {step.output_map().begin(), step.output_map().end()}};
}

EnsembleConfig ReadEnsemble(const inference::ModelConfig& message, FileFindings& findings) {
  const auto refuse = [&](bool wrong, std::string_view why) {
    if (wrong) findings.Error("config-malformed", why);
  };
  const inference::ModelEnsembling& section = message.ensemble_scheduling();
  refuse(message.platform() != "ensemble", "ensemble_scheduling needs platform: \"ensemble\"");
  refuse(message.has_dynamic_batching() || message.has_sequence_batching(),
         "an ensemble has no dynamic_batching or sequence_batching; its members do");
  if (section.step().empty() || section.step_size() > kMaxSteps) {
    refuse(true, absl::StrFormat("ensemble_scheduling has %s; expected 1 to %d",
                                 Counted(section.step_size(), "step"), kMaxSteps));
    return {};
  }
  EnsembleConfig ensemble{.max_in_flight = section.max_inflight_requests()};
  for (int i = 0; i < section.step_size(); ++i) {
    absl::StatusOr<EnsembleStep> step = ReadStep(section.step(i));
    refuse(!step.ok(), At(absl::StrCat("step ", i + 1), step.status()).message());
    if (step.ok()) ensemble.steps.push_back(*std::move(step));
  }
  // With a step left out, the findings about the others' tensors would mislead.
  if (std::ssize(ensemble.steps) < section.step_size()) ensemble.steps.clear();
  return ensemble;
}

absl::StatusOr<ControlInput> ReadControl(const std::string& name, const Sequences::Control& given) {
  if (!Sequences::Control::Kind_IsValid(given.kind())) return Invalid("its kind is unknown");
  ControlInput control{.name = name, .kind = static_cast<ControlInput::Kind>(given.kind())};
  int lists = 0;
  int values = 0;
  const auto take = [&](const auto& list, DType dtype) {
    if (list.empty()) return;
    ++lists;
    values = list.size();
    control.dtype = dtype;
    control.false_true = {static_cast<double>(list[0]), static_cast<double>(list[values - 1])};
  };
  take(given.int32_false_true(), DType::kInt32);
  take(given.fp32_false_true(), DType::kFloat32);
  take(given.bool_false_true(), DType::kBool);
  if (control.kind != ControlInput::Kind::kId) {
    if (lists == 1 && values == 2) return control;
    return Invalid(
        "expected two values in one of int32_false_true, fp32_false_true and bool_false_true");
  }
  control.dtype = ConfigType(given.data_type());
  using enum DType;
  if (lists > 0 || std::ranges::count(std::array{kUint64, kInt64, kUint32, kInt32, kString},
                                      control.dtype) == 0) {
    return Invalid(
        "expected only a data_type: TYPE_UINT64, TYPE_INT64, TYPE_UINT32, TYPE_INT32 or "
        "TYPE_STRING");
  }
  return control;
}

absl::StatusOr<StateConfig> ReadState(const Sequences::State& given) {
  StateConfig state{.input = given.input_name(),
                    .output = given.output_name(),
                    .dtype = ConfigType(given.data_type()),
                    .dims = Shape(given.dims().begin(), given.dims().end())};
  if (state.input.empty() || state.output.empty() || state.dtype == DType::kUndefined ||
      state.dims.empty()) {
    return Invalid("expected an input_name, an output_name, a data_type and dims");
  }
  if (std::ranges::min(state.dims) < kUnknown) return Invalid("dims has a size below -1");
  if (given.initial_state().empty()) {
    state.initial_dims = state.dims;
    std::ranges::replace(state.initial_dims, kUnknown, 1);
    return state;
  }
  if (given.initial_state_size() > 1) return Invalid("expected at most one initial_state");
  const Sequences::InitialState& initial = given.initial_state(0);
  state.initial_dims.assign(initial.dims().begin(), initial.dims().end());
  if (initial.data_type() != given.data_type() || !IsKnown(state.initial_dims) ||
      !std::ranges::equal(state.initial_dims, state.dims, std::not_fn(SurelyDiffer))) {
    return Invalid("its initial_state must be %s, with fixed dims that fit %s",
                   ConfigTypeName(state.dtype), ShapeString(state.dims));
  }
  if (initial.has_zero_data()) return state;
  if (!initial.has_data_file()) return Invalid("its initial_state needs zero_data or a data_file");
  const absl::StatusOr<std::string> file = CleanRelativePath(initial.data_file());
  RETURN_IF_ERROR(At("data_file", file.status()));
  state.initial_file = "initial_state/" + *file;
  return state;
}

SequenceConfig ReadSequences(const inference::ModelConfig& message, FileFindings& findings) {
  const auto refuse = [&](std::string_view what, std::string_view name, const absl::Status& why) {
    findings.Error("config-malformed", At(absl::StrCat(what, " ", Quoted(name)), why).message());
  };
  if (message.has_dynamic_batching()) {
    findings.Error("config-malformed", "it has both dynamic_batching and sequence_batching");
  }
  auto section = std::make_shared<Sequences>(message.sequence_batching());
  if (section->max_sequence_idle_microseconds() == 0) {
    section->set_max_sequence_idle_microseconds(kDefaultIdleMicroseconds);
  }
  const auto& preferred = section->oldest().preferred_batch_size();
  SequenceConfig config{
      .idle_limit =
          std::chrono::microseconds(BoundedSetting(section->max_sequence_idle_microseconds())),
      .batching = {.preferred_batch_sizes = {preferred.begin(), preferred.end()},
                   .max_queue_delay_microseconds =
                       BoundedSetting(section->oldest().max_queue_delay_microseconds() +
                                      section->direct().max_queue_delay_microseconds())},
      .message = section};
  for (const Sequences::ControlInput& input : section->control_input()) {
    absl::StatusOr<ControlInput> control = input.control_size() == 1
                                               ? ReadControl(input.name(), input.control(0))
                                               : Invalid("expected exactly one control");
    if (control.ok() && std::ranges::count(config.controls, control->kind, &ControlInput::kind)) {
      control = Invalid("another control_input has the same kind");
    }
    control.ok() ? config.controls.push_back(*std::move(control))
                 : refuse("control_input", input.name(), control.status());
  }
  std::set<std::string> outputs;
  for (const Sequences::State& given : section->state()) {
    absl::StatusOr<StateConfig> state = ReadState(given);
    if (state.ok() && !outputs.insert(state->output).second) {
      state = Invalid("another state has the same output_name");
    }
    state.ok() ? config.states.push_back(*std::move(state))
               : refuse("state", given.input_name(), state.status());
  }
  return config;
}

}  // namespace

void ReadPipelineConfig(const inference::ModelConfig& message, ServingConfig& config,
                        FileFindings& findings) {
  if (message.has_ensemble_scheduling() || message.platform() == "ensemble") {
    config.ensemble = std::make_shared<EnsembleConfig>(ReadEnsemble(message, findings));
  } else if (message.has_sequence_batching()) {
    config.sequence = std::make_shared<SequenceConfig>(ReadSequences(message, findings));
  }
}

void DescribePipeline(const ServingConfig& config, inference::ModelConfig& out) {
  if (config.sequence) *out.mutable_sequence_batching() = *config.sequence->message;
  if (!config.ensemble) return;
  out.clear_backend();
  out.clear_default_model_filename();
  out.clear_instance_group();
  inference::ModelEnsembling& section = *out.mutable_ensemble_scheduling();
  section.set_max_inflight_requests(config.ensemble->max_in_flight);
  for (const EnsembleStep& step : config.ensemble->steps) {
    inference::ModelEnsembling::Step& described = *section.add_step();
    described.set_model_name(step.model);
    described.set_model_version(step.version == 0 ? -1 : step.version);
    described.mutable_input_map()->insert(step.inputs.begin(), step.inputs.end());
    described.mutable_output_map()->insert(step.outputs.begin(), step.outputs.end());
  }
}

}  // namespace onnxd
