// Loads a model from a file, as an upload does, and runs it.
#include <onnx/onnx_pb.h>

#include <fstream>

#include "engine/base/memory.h"
#include "engine/model.h"
#include "tests/fuzz/fed_inputs.h"
#include "tests/fuzz/fuzzer.h"

namespace onnxd::fuzz {
namespace {

// Gives the model's path. Beside it is a file for external data to name.
std::string Prepare() {
  SetMemoryBudget(kMemoryBudget);
  const std::filesystem::path folder = MakeScratchFolder();
  std::ofstream(folder / "weights.bin") << std::string(1 << 16, '\1');
  return folder / "model.onnx";
}

std::vector<NamedValue> TakeFedInputs(std::string& bytes) {
  std::vector<NamedValue> inputs;
  onnx::ModelProto model;
  if (!model.ParseFromString(bytes) || !model.has_graph()) return inputs;
  google::protobuf::erase_if(
      *model.mutable_graph()->mutable_initializer(), [&](const auto& tensor) {
        if (tensor.doc_string() != kFed) return false;
        absl::StatusOr<NamedValue> input = ParseTensorProto(tensor.SerializeAsString());
        RequireNotInternal(input.status());
        if (input.ok()) inputs.push_back(*std::move(input));
        return true;
      });
  if (!inputs.empty()) bytes = model.SerializeAsString();
  return inputs;
}

// Zeros for the inputs that the file does not bring. Now and then, a default is overridden.
void AddMissingInputs(const Model& model, size_t dice, std::vector<NamedValue>& inputs) {
  for (const ValueSpec& spec : model.inputs()) {
    if (std::ranges::count(inputs, spec.name, &NamedValue::name) > 0) continue;
    if (spec.has_default && dice % 2 == 0) continue;
    Shape shape = spec.shape;
    std::ranges::replace(shape, -1, dice % 3 + 1);
    const absl::StatusOr<Tensor> zeros = Tensor::Zeros(spec.dtype, shape);
    if (!zeros.ok()) continue;
    const bool is_sequence = spec.kind == ValueKind::kSequence;
    const absl::StatusOr<Value> value =
        is_sequence ? Value::Sequence(spec.dtype, {*zeros, *zeros}) : Value(*zeros);
    if (value.ok()) inputs.push_back({spec.name, *value});
  }
}

void LoadAndRun(std::string bytes) {
  static const std::string path = Prepare();
  static const auto threads = std::make_shared<ThreadPool>(2);
  // What varies from input to input depends on the input alone, so that a find can be run again.
  const size_t dice = std::hash<std::string>()(bytes) >> 8;
  std::vector<NamedValue> inputs = TakeFedInputs(bytes);
  std::ofstream(path, std::ios::binary) << bytes;

  const LoadResult loaded = Load(path, {.threads = dice % 5 == 0 ? threads : nullptr,
                                        .limits = {.max_nodes = 2000, .max_folding_seconds = 1}});
  for (const Finding& finding : loaded.report.findings) {
    const bool out_of_memory = finding.ToString().find("--memory-budget") != std::string::npos;
    Require(finding.code != "load-failed" || out_of_memory, finding.ToString());
  }
  if (loaded.model == nullptr) return;
  AddMissingInputs(*loaded.model, dice, inputs);
  RunOptions options;
  options.control.deadline = RunControl::Clock::now() + std::chrono::milliseconds(200);
  const absl::StatusOr<std::vector<NamedValue>> outputs = loaded.model->Run(inputs, options);
  RequireNotInternal(outputs.status());
  for (size_t i = 0; outputs.ok() && i < outputs->size(); ++i) {
    // Reads every element.
    RequireNotInternal(SerializeValueProto({.optional = true}, (*outputs)[i].value).status());
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  LoadAndRun(std::string(AsText(data, size)));
  Require(MemoryInUse() == 0, "an unloaded model holds none of the memory budget");
  return 0;
}

}  // namespace onnxd::fuzz
