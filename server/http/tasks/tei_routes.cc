// The routes of Hugging Face's Text Embeddings Inference, but for /rerank.
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "server/api/version.h"
#include "server/http/tasks/task_json.h"
#include "server/http/tasks/task_routes.h"

namespace onnxd::rest {
namespace {

using enum TaskKind;

constexpr TaskNeed kTextModel{[](TaskKind kind) { return !TakesImages(kind) && !Generates(kind); },
                              "a text model that does not generate"};
constexpr TaskNeed kClassifier{
    [](TaskKind kind) { return kind == kTextClassification || kind == kRerank; },
    "a text classifier or a reranker"};

absl::StatusOr<ReplyWriter> DecodeEmbed(const TaskCall& call, InferRequest& request) {
  request.task.truncate_by_default = request.task.normalize_by_default = true;
  ReadOptions(call.body, request.task);
  ASSIGN_OR_RETURN(const Texts texts, ReadTexts(call.body, "inputs"));
  RETURN_IF_ERROR(AddInput(kTextInput, texts, request));
  return WriteRows;
}

absl::StatusOr<ReplyWriter> DecodePredict(const TaskCall& call, InferRequest& request) {
  request.task.truncate_by_default = true;
  ReadOptions(call.body, request.task);
  ASSIGN_OR_RETURN(const JsonValue* inputs, Member(call.body, "inputs"));
  const bool is_batch = !Items(*inputs).empty() && Items(*inputs)[0].As<JsonValue::Array>();
  Texts firsts;
  Texts seconds;
  for (const JsonValue& sequence : is_batch ? Items(*inputs) : std::span(inputs, 1)) {
    const std::span<const JsonValue> texts = Items(sequence);
    if (texts.empty() || texts.size() > 2 || !texts.front().As<std::string>() ||
        !texts.back().As<std::string>()) {
      return Invalid(
          R"(expected "inputs" to be a string, one pair ["a", "b"], or a batch [["a"], ["a", "b"]])");
    }
    firsts.emplace_back(*texts[0].As<std::string>());
    seconds.push_back(texts.size() == 2 ? *texts[1].As<std::string>() : std::string_view());
  }
  RETURN_IF_ERROR(AddPairs(call.task, firsts, seconds, request));
  AskForScores(call.task, request);
  return LabelsWriter(call.task, is_batch);
}

absl::StatusOr<ReplyWriter> DecodeTokenize(const TaskCall& call, InferRequest& request) {
  ReadOptions(call.body, request.task);
  ASSIGN_OR_RETURN(const Texts texts, ReadTexts(call.body, "inputs"));
  RETURN_IF_ERROR(AddInput(kTextInput, texts, request));
  request.outputs = {{std::string(kTokensOutput)}};
  return JsonOutputWriter(/*nested=*/true);
}

void WriteModelType(const TaskInfo& task, JsonWriter& json) {
  json.BeginObject();
  if (task.kind == kEmbedding) {
    const auto name = [](std::string* out, Pooling mode) { *out += PoolingName(mode); };
    json.Key("embedding").BeginObject().Key("pooling");
    json.String(task.pooling.empty() ? "graph" : absl::StrJoin(task.pooling, "+", name));
  } else if (Generates(task.kind)) {
    json.Key(TaskName(task.kind)).BeginObject();
  } else {
    json.Key(task.kind == kRerank ? "reranker" : "classifier").BeginObject();
    json.Key("id2label").BeginObject();
    for (size_t i = 0; i < task.labels.size(); ++i)
      json.Key(absl::StrCat(i)).String(task.labels[i]);
    json.EndObject();
  }
  json.EndObject().EndObject();
}

}  // namespace

void TeiEmbed(Call& call, const Respond& respond) {
  ServeTask(call, respond, kEmbedder, DecodeEmbed);
}

void TeiPredict(Call& call, const Respond& respond) {
  ServeTask(call, respond, kClassifier, DecodePredict);
}

void TeiTokenize(Call& call, const Respond& respond) {
  ServeTask(call, respond, kTextModel, DecodeTokenize);
}

absl::StatusOr<HttpResponse> TeiInfo(Call& call) {
  ASSIGN_OR_RETURN(const ModelVersionPtr model, call.api.FindForTask(call.name, kAnyTask));
  const TaskInfo& task = *model->servable->task();
  JsonWriter json;
  json.BeginObject().Key("model_id").String(model->name).Key("task").String(TaskName(task.kind));
  WriteModelType(task, json.Key("model_type"));
  json.Key("max_input_length").Int(task.max_tokens);
  json.Key("max_client_batch_size").Int(task.limits.max_inputs);
  json.Key("version").String(ServerVersion());
  return HttpResponse{.body = json.EndObject().Take()};
}

}  // namespace onnxd::rest
