#include "server/servables/sequence/sequence_plan.h"

#include <algorithm>
#include <cstring>

#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/config/labels.h"
#include "server/config/pipeline_config.h"
#include "server/config/triton_defaults.h"
#include "server/config/validate.h"

namespace onnxd {
namespace {

bool Lists(const std::vector<TensorConfig>& tensors, std::string_view name) {
  return std::ranges::count(tensors, name, &TensorConfig::name) > 0;
}

std::vector<TensorConfig> HiddenInputs(const SequenceConfig& sequence) {
  std::vector<TensorConfig> hidden;
  for (const ControlInput& control : sequence.controls) {
    hidden.push_back({.name = control.name, .dtype = control.dtype, .dims = {1}});
  }
  for (const StateConfig& state : sequence.states) {
    hidden.push_back({.name = state.input, .dtype = state.dtype, .dims = state.dims});
  }
  return hidden;
}

// Sequence models always follow Triton's defaults, unless the states' dims spell out the first
// axis.
void ApplyDefaults(const ModelSummary& graph, const ConfigDefaults& defaults,
                   ServingConfig& config) {
  ServingConfig states{.inputs = HiddenInputs(*config.sequence)};
  if (TritonWouldBatch(graph, states)) ApplyTritonDefaults(graph, defaults, config);
}

// Each string is a 4-byte length, and then its bytes.
absl::Status ReadStrings(std::string_view bytes, Tensor& tensor) {
  for (std::string& text : tensor.mutable_values<std::string>()) {
    uint32_t size = 0;
    if (bytes.size() >= sizeof size) std::memcpy(&size, bytes.data(), sizeof size);
    if (bytes.size() < sizeof size + size) {
      return Invalid("expected %s, but the file ends early", Counted(tensor.size(), "string"));
    }
    text = bytes.substr(sizeof size, size);
    bytes.remove_prefix(sizeof size + size);
  }
  if (!bytes.empty()) return Invalid("it has more than %s", Counted(tensor.size(), "string"));
  return tensor.ReserveCharacters();
}

absl::StatusOr<Tensor> InitialState(const StateConfig& state, bool batched, const Path& folder,
                                    UsedFiles& files) {
  Shape shape = state.initial_dims;
  if (batched) shape.insert(shape.begin(), 1);
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(state.dtype, shape));
  if (state.initial_file.empty()) return tensor;
  ASSIGN_OR_RETURN(const FileInfo info, files.Add(folder / state.initial_file));
  ASSIGN_OR_RETURN(const Reservation memory, Reservation::Make(info.bytes));
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(folder / state.initial_file, info.bytes));
  if (state.dtype == DType::kString) {
    RETURN_IF_ERROR(ReadStrings(bytes, tensor));
    return tensor;
  }
  if (std::ssize(bytes) != tensor.byte_size()) {
    return Invalid("expected the %d bytes of %s, but the file has %d", tensor.byte_size(),
                   tensor.TypeString(), bytes.size());
  }
  const bool is_bool = state.dtype == DType::kBool;
  std::ranges::transform(bytes, tensor.mutable_data<char>(),
                         [&](char byte) { return is_bool ? static_cast<char>(byte != 0) : byte; });
  return tensor;
}

}  // namespace

SequencePlan PlanSequences(ServableSource& source, const ConfigDefaults& defaults, Report& report,
                           UsedFiles& files) {
  ServingConfig& config = *source.config;
  const SequenceConfig& sequence = *config.sequence;
  ApplyDefaults(report.summary, defaults, config);
  config.dynamic_batching = sequence.batching;

  const std::vector<TensorConfig> hidden = HiddenInputs(sequence);
  const auto is_hidden = [&](const TensorConfig& input) { return Lists(hidden, input.name); };
  std::erase_if(config.inputs, is_hidden);
  config.inputs.insert(config.inputs.end(), hidden.begin(), hidden.end());
  if (config.outputs.empty()) {
    for (const ValueSpec& output : report.summary.outputs) {
      if (std::ranges::count(sequence.states, output.name, &StateConfig::output) > 0) continue;
      config.outputs.push_back({.name = output.name, .any_rank = true});
    }
  }
  const size_t shown_outputs = config.outputs.size();
  FileFindings findings(source.config_name, report.findings);
  for (const StateConfig& state : sequence.states) {
    if (Lists(config.outputs, state.output)) continue;
    config.outputs.push_back({.name = state.output, .dtype = state.dtype, .dims = state.dims});
  }
  FitConfigToGraph(report.summary, config, findings);
  ReadLabels(source.config_folder, config, report.findings, files);

  SequencePlan plan{.signature = config};
  plan.signature.dynamic_batching.reset();
  plan.signature.outputs.resize(shown_outputs);
  std::erase_if(plan.signature.inputs, is_hidden);
  for (const StateConfig& state : sequence.states) {
    const auto output = std::ranges::find(config.outputs, state.output, &TensorConfig::name);
    if (output->dtype != state.dtype && output->dtype != DType::kUndefined) {
      findings.Error("config-mismatch",
                     absl::StrFormat("state %s is %v, but its output %s is %v", Quoted(state.input),
                                     state.dtype, Quoted(state.output), output->dtype));
    }
    const absl::StatusOr<Tensor> initial =
        InitialState(state, config.max_batch_size > 0, source.config_folder, files);
    plan.initial_states.push_back(initial.value_or(Tensor()));
    if (initial.ok()) continue;
    FileFindings(state.initial_file.empty() ? source.config_name : state.initial_file,
                 report.findings)
        .Fail("config-mismatch", At("the first value of " + Quoted(state.input), initial.status()));
  }
  return plan;
}

}  // namespace onnxd
