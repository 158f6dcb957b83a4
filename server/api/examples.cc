#include "server/api/examples.h"

#include <algorithm>
#include <future>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/wire_tensor.h"
#include "server/lifecycle/registry.h"
#include "server/servables/example/input_search.h"
#include "server/servables/sequence_state.h"
#include "server/store/graph_choice.h"
#include "server/store/used_files.h"

namespace onnxd {
namespace {

// An example ends its sequence, so it takes an id that a client is unlikely to be using.
constexpr uint64_t kExampleSequenceNumber = 2147483647;
constexpr std::string_view kExampleSequenceName = "onnxd-example";

void AddInputs(const MadeUpInputs& inputs, v1::Example& example) {
  for (const MadeUpInput& input : inputs) {
    v1::ExampleInput& out = *example.add_inputs();
    out.set_name(WireName(input.name));
    out.set_datatype(DatatypeName(input.dtype));
    out.mutable_shape()->Add(input.shape.begin(), input.shape.end());
    out.mutable_values()->Add(input.values.begin(), input.values.end());
    out.set_is_file(input.is_file);
  }
}

v1::Example TaskExample(std::string_view task) {
  const auto is = [&](TaskKind kind) { return task == TaskName(kind); };
  MadeUpInputs inputs;
  const auto add = [&](std::string_view name, std::string_view value, bool is_file = false) {
    inputs.push_back({std::string(name), DType::kString, {1}, {std::string(value)}, is_file});
  };
  if (is(TaskKind::kImageClassification) || is(TaskKind::kObjectDetection)) {
    add(kImageInput, kExampleImage, /*is_file=*/true);
  } else if (is(TaskKind::kTranscription)) {
    add(kAudioInput, kExampleAudio, /*is_file=*/true);
  } else if (is(TaskKind::kGeneration)) {
    add(kPromptInput, "Once upon a time");
  } else if (is(TaskKind::kRerank)) {
    add(kQueryInput, "Who purrs?");
    add(kTextInput, "Cats purr");
  } else {
    add(kTextInput, "Ada loves Rome");
  }
  v1::Example example;
  example.set_task(task);
  AddInputs(inputs, example);
  return example;
}

const ValueSpec* SpecNamed(std::span<const ValueSpec> specs, std::string_view name) {
  const auto found = std::ranges::find(specs, name, &ValueSpec::name);
  return found == specs.end() ? nullptr : &*found;
}

// The required inputs as clients see them, with the graph's names for their dimensions. The type of
// an input that the protocol cannot carry is kUndefined.
std::vector<ValueSpec> WireInputs(const ModelVersion& model) {
  const ServingConfig& config = model.config();
  std::vector<ValueSpec> specs;
  for (const TensorConfig& input : config.inputs) {
    const ValueSpec* own = SpecNamed(model.report.summary.inputs, input.name);
    if (input.optional || (own != nullptr && own->optional)) continue;
    const bool is_carried =
        !DatatypeName(input.dtype).empty() && (own == nullptr || own->kind == ValueKind::kTensor);
    ValueSpec& spec =
        specs.emplace_back(ValueSpec{.name = WireName(input.name),
                                     .dtype = is_carried ? input.dtype : DType::kUndefined,
                                     .has_rank = !input.any_rank});
    if (input.any_rank) continue;
    spec.shape = input.dims;
    if (config.max_batch_size > 0) spec.shape.insert(spec.shape.begin(), kUnknown);
    if (own != nullptr && own->shape.size() == spec.shape.size()) spec.dim_names = own->dim_names;
  }
  return specs;
}

// Empty, which asks for all, unless the protocol can carry only some.
std::vector<std::string> OutputsToAskFor(const ModelVersion& model) {
  std::vector<std::string> names;
  for (const TensorConfig& output : model.config().outputs) {
    const ValueSpec* own = SpecNamed(model.report.summary.outputs, output.name);
    if (own != nullptr && own->kind != ValueKind::kTensor) continue;
    if (!DatatypeName(output.dtype).empty()) names.push_back(WireName(output.name));
  }
  if (names.size() == model.config().outputs.size()) names.clear();
  return names;
}

class WaitingSink final : public ReplySink {
 public:
  std::future<absl::StatusOr<InferResult>> result() { return result_.get_future(); }
  void Finish(absl::StatusOr<InferResult> result) override { result_.set_value(std::move(result)); }

 private:
  std::promise<absl::StatusOr<InferResult>> result_;
};

absl::StatusOr<InferResult> SubmitAndWait(Servable& servable, InferRequest request) {
  SequenceState state;
  if (request.sequence.has_id()) request.sequence = {request.sequence.id, true, true, &state};
  auto sink = std::make_unique<WaitingSink>();
  std::future<absl::StatusOr<InferResult>> result = sink->result();
  servable.Submit(std::move(request), std::move(sink));
  return result.get();
}

InputLeads LeadsOf(const ModelVersion& model, const VersionSource& source) {
  const ServingConfig& config = model.config();
  if (source.folder.empty() || config.ensemble != nullptr) return {};
  UsedFiles unused;
  return {.graph = FindGraph(source, config.settings.file, config.default_model_filename, unused)
                       .value_or(Path()),
          .samples_folder = source.loose_file.empty() || source.loose_file == source.folder
                                ? source.folder
                                : Path(),
          .graph_inputs = model.report.summary.inputs};
}

// Returns why the example is a guess, which is also its `problem`.
absl::Status SearchExample(const ModelVersion& model, const VersionSource& source,
                           const RunControl& control, v1::Example& example) {
  if (const TaskInfo* task = model.servable->task()) {
    example = TaskExample(TaskName(task->kind));
    return absl::OkStatus();
  }
  const std::vector<ValueSpec> specs = WireInputs(model);
  const auto uncarried = std::ranges::find(specs, DType::kUndefined, &ValueSpec::dtype);
  if (uncarried != specs.end()) {
    AddInputs(GuessInputs(specs), example);
    example.set_problem("the inference protocol cannot carry input " + Quoted(uncarried->name));
    return Invalid("%s", example.problem());
  }
  InferRequest request{.model_name = model.name, .uncounted = true};
  for (const std::string& name : OutputsToAskFor(model)) {
    request.outputs.push_back({name});
    example.add_outputs(name);
  }
  const auto run = [&](std::vector<NamedValue> inputs, const RunControl& limited) {
    request.inputs = std::move(inputs);
    request.control = limited;
    absl::StatusOr<InferResult> result = SubmitAndWait(*model.servable, request);
    // Only the error tells that an ensemble has a member with state, and which kind of id it takes.
    SequenceId& id = request.sequence.id;
    const bool may_have_state =
        model.config().sequence != nullptr || model.config().ensemble != nullptr;
    while (may_have_state && absl::StrContains(result.status().message(), "sequence_id") &&
           id.index() == 0) {
      id = request.sequence.has_id() ? SequenceId(std::string(kExampleSequenceName))
                                     : SequenceId(kExampleSequenceNumber);
      example.set_sequence_id(id.index() == 0 ? absl::StrCat(kExampleSequenceNumber)
                                              : Quoted(kExampleSequenceName));
      result = SubmitAndWait(*model.servable, request);
    }
    RETURN_IF_ERROR(result.status());
    for (const InferOutput& output : result->outputs) {
      example.set_reply_bytes(example.reply_bytes() + RawSize(output.tensor));
    }
    return absl::OkStatus();
  };
  const FoundInputs found = SearchInputs(specs, LeadsOf(model, source), control, run);
  AddInputs(found.inputs, example);
  example.set_problem(Printable(found.status.message()));
  return found.status;
}

}  // namespace

v1::Example FindExample(const ModelVersion& model, const VersionSource& source,
                        const RunControl& control) {
  v1::Example example;
  SearchExample(model, source, control, example).IgnoreError();
  return example;
}

v1::Example GuessExample(const v1::Report& report) {
  if (!report.task().name().empty()) return TaskExample(report.task().name());
  std::vector<ValueSpec> specs;
  for (const v1::ValueSpec& input : report.summary().inputs()) {
    if (input.optional()) continue;
    const std::string_view datatype =
        input.kind() == "tensor" ? input.datatype() : std::string_view();
    specs.push_back({.name = input.name(),
                     .dtype = ParseDatatype(datatype).value_or(DType::kUndefined),
                     .has_rank = input.has_rank(),
                     .shape = {input.shape().begin(), input.shape().end()},
                     .dim_names = {input.dim_names().begin(), input.dim_names().end()}});
  }
  v1::Example example;
  AddInputs(GuessInputs(specs), example);
  example.set_problem("the model has not been run");
  return example;
}

absl::StatusOr<v1::GetExampleResponse> ExampleCache::Get(std::string_view name, int64_t version,
                                                         const RunControl& control) {
  v1::GetExampleResponse response;
  ModelVersionPtr found;
  ModelVersionPtr loaded;
  while (loaded == nullptr) {
    RETURN_IF_ERROR(control.Check());
    ASSIGN_OR_RETURN(found, registry_.Find(name, version));
    response.set_version(found->version);
    {
      const absl::MutexLock lock(mutex_);
      if (const auto known = examples_.find(found); known != examples_.end()) {
        *response.mutable_example() = known->second;
        return response;
      }
    }
    const bool must_load = found->slot != nullptr && found->servable->task() == nullptr;
    ASSIGN_OR_RETURN(loaded, must_load ? registry_.Use(*found) : found);
  }
  const absl::Status status =
      SearchExample(*loaded, registry_.SourceOf(name, found->version).value_or(VersionSource()),
                    control, *response.mutable_example());
  // A search that was cut short may end better another time.
  if (status.ok() || absl::IsInvalidArgument(status)) {
    const absl::MutexLock lock(mutex_);
    std::erase_if(examples_, [](const auto& entry) { return entry.first.expired(); });
    examples_[found] = response.example();
  }
  return response;
}

}  // namespace onnxd
