#include "server/servables/task/task_signature.h"

#include <algorithm>

#include "server/common/json_writer.h"

namespace onnxd {
namespace {

std::string_view TaskDatatype(DType dtype) {
  return dtype == DType::kString ? "BYTES" : dtype == DType::kBool ? "BOOL" : "FP32";
}

std::string TensorsJson(const std::vector<TensorConfig>& tensors) {
  JsonWriter json;
  json.BeginArray();
  for (const TensorConfig& tensor : tensors) {
    json.BeginObject().Key("name").String(tensor.name);
    json.Key("datatype").String(TaskDatatype(tensor.dtype));
    json.Key("shape").Ints(tensor.dims);
    if (tensor.optional) json.Key("optional").Bool(true);
    json.EndObject();
  }
  return json.EndArray().Take();
}

}  // namespace

ServingConfig TaskSignature(const TaskInfo& task, ServingConfig graph) {
  graph.parameters["task"] = TaskName(task.kind);
  graph.parameters["task_inputs"] = TensorsJson(task.inputs);
  graph.parameters["task_outputs"] = TensorsJson(task.outputs);
  if (std::ranges::count(task.outputs, kScoresOutput, &TensorConfig::name) > 0) {
    JsonWriter json;
    json.BeginArray();
    for (const std::string& label : task.labels) json.String(label);
    graph.parameters[std::string(kScoreLabelsParameter)] = json.EndArray().Take();
  }
  if (graph.settings.task_signature) {
    graph.max_batch_size = 0;
    graph.inputs = task.inputs;
    graph.outputs = task.outputs;
  }
  return graph;
}

}  // namespace onnxd
