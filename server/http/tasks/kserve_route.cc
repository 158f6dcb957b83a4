// KServe's v1 `:predict`, for a model with a task.
#include <deque>

#include "absl/strings/escaping.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_document.h"
#include "server/http/tasks/task_json.h"
#include "server/http/tasks/task_routes.h"

namespace onnxd::rest {
namespace {

// A string, or {"b64": ...}. Images stay in base64, and decoded texts are kept in `decoded`.
absl::StatusOr<std::string_view> ReadValue(const JsonValue& value, bool is_image,
                                           std::deque<std::string>& decoded) {
  if (const auto* text = value.As<std::string>()) return *text;
  const JsonValue* encoded = value.Find("b64");
  if (encoded == nullptr || encoded->As<std::string>() == nullptr) {
    return Invalid(R"(expected a string or {"b64": ...}, but got %s)", value.KindName());
  }
  if (is_image) return *encoded->As<std::string>();
  if (!absl::Base64Unescape(*encoded->As<std::string>(), &decoded.emplace_back())) {
    return Invalid("\"b64\" is not base64");
  }
  return decoded.back();
}

// An instance is one value, or a record with a value for each of the task's inputs.
absl::Status ReadInstance(const JsonValue& instance, const TaskInfo& task,
                          std::deque<std::string>& decoded, std::vector<Texts>& columns) {
  const bool is_record = instance.As<JsonValue::Object>() && instance.Find("b64") == nullptr;
  for (size_t i = 0; i < task.inputs.size(); ++i) {
    const TensorConfig& input = task.inputs[i];
    const bool is_main = input.name == kTextInput || input.name == kImageInput;
    const JsonValue* value = is_record ? instance.Find(input.name) : is_main ? &instance : nullptr;
    if (value == nullptr && !input.optional) {
      return Invalid("expected a record with %s", Quoted(input.name));
    }
    columns[i].emplace_back();
    if (value == nullptr) continue;
    ASSIGN_OR_RETURN(columns[i].back(), ReadValue(*value, TakesImages(task.kind), decoded));
  }
  return absl::OkStatus();
}

absl::Status WriteClasses(const TaskInfo& task, const InferResponse& response, CountedJson& json) {
  const Tensor& scores = response.outputs[0].tensor;
  json.BeginArray();
  for (int64_t i = 0; i < scores.dim(0); ++i) {
    json.String(task.labels[BestFirst(Row(scores, i), 1)[0]]);
    RETURN_IF_ERROR(json.Count());
  }
  json.EndArray().Key("probabilities");
  RETURN_IF_ERROR(WriteRows(response, json));
  json.Key("classes").Raw(response.outputs[0].class_labels);
  return absl::OkStatus();
}

absl::Status WritePredictions(const TaskInfo& task, const InferResponse& response,
                              CountedJson& json) {
  switch (task.kind) {
    case TaskKind::kEmbedding:
      return WriteRows(response, json);
    case TaskKind::kRerank:
      WriteNumbers(response.outputs[0].tensor.values<float>(), json);
      return absl::OkStatus();
    case TaskKind::kTextClassification:
    case TaskKind::kImageClassification:
      return WriteClasses(task, response, json);
    default:
      return JsonOutputWriter(/*nested=*/true)(response, json);
  }
}

absl::StatusOr<ReplyWriter> DecodeKserveCall(const TaskCall& call, InferRequest& request) {
  const TaskInfo& task = call.task;
  request.task.truncate_by_default = request.task.base64_files = true;
  ASSIGN_OR_RETURN(const auto* options, call.body.Optional<JsonValue::Object>("parameters"));
  if (options != nullptr) ReadOptions(*call.body.Find("parameters"), request.task);
  ASSIGN_OR_RETURN(const auto* instances, call.body.Required<JsonValue::Array>("instances"));
  std::deque<std::string> decoded;
  std::vector<Texts> columns(task.inputs.size());
  for (size_t i = 0; i < instances->size(); ++i) {
    const absl::Status status = ReadInstance((*instances)[i], task, decoded, columns);
    if (!status.ok()) return At(absl::StrCat("instance ", i), status);
  }
  for (size_t i = 0; i < columns.size(); ++i) {
    RETURN_IF_ERROR(AddInput(task.inputs[i].name, columns[i], request));
  }
  if (task.outputs.size() > 1) AskForScores(task, request);
  return [&task](const InferResponse& response, CountedJson& json) {
    json.BeginObject().Key("predictions");
    RETURN_IF_ERROR(WritePredictions(task, response, json));
    json.EndObject();
    return absl::OkStatus();
  };
}

}  // namespace

bool HasTaskInstances(const ModelVersion& model, std::string_view body) {
  if (model.servable->task() == nullptr) return false;
  JsonDocument document;
  simdjson::ondemand::value first;
  if (!document.Open(TrimmedJson(body)).ok() ||
      document.root().at_pointer("/instances/0").get(first) != simdjson::SUCCESS) {
    return false;
  }
  if (!first.raw_json_token().starts_with('{')) return first.raw_json_token().starts_with('"');
  for (auto field : first.get_object()) {
    simdjson::ondemand::value value;
    if (field.value().get(value) != simdjson::SUCCESS) break;
    if (value.raw_json_token().starts_with('[')) return false;
  }
  return true;
}

void PredictWithTask(Call& call, const Respond& respond) {
  static constexpr TaskNeed kNeed{[](TaskKind kind) { return !Generates(kind); },
                                  "a model whose task does not generate"};
  ServeTask(call, respond, kNeed, DecodeKserveCall);
}

}  // namespace onnxd::rest
