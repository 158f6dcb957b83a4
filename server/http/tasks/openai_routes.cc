// OpenAI's /v1/models and /v1/embeddings.
#include "absl/strings/escaping.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/http/tasks/task_json.h"
#include "server/http/tasks/task_routes.h"

namespace onnxd::rest {
namespace {

// OpenAI's members, and then KServe's. `model` is null if no version is loaded.
void WriteModel(std::string_view name, const ModelVersion* model, JsonWriter& json) {
  json.BeginObject().Key("id").String(name).Key("object").String("model").Key("created");
  json.Int(model == nullptr ? 0 : std::chrono::system_clock::to_time_t(model->loaded_at));
  json.Key("owned_by").String("onnxd").Key("name").String(name).Key("ready").Bool(model != nullptr);
  if (model != nullptr && !model->report.task.name.empty()) {
    json.Key("task").String(model->report.task.name);
  }
  json.EndObject();
}

// `input` is one list of token ids, or a list of those.
absl::Status AddTokenIds(const JsonValue& input, InferRequest& request) {
  const bool is_batch = Items(input)[0].As<JsonValue::Array>() != nullptr;
  std::vector<std::string> packed;
  for (const JsonValue& list : is_batch ? Items(input) : std::span(&input, 1)) {
    ASSIGN_OR_RETURN(packed.emplace_back(), PackTokenIds(list, "input"));
  }
  request.task.texts_are_ids = true;
  return AddInput(kTextInput, Texts(packed.begin(), packed.end()), request);
}

absl::Status WriteEmbeddings(const InferResponse& response, bool base64, CountedJson& json) {
  const Tensor& embeddings = response.outputs[0].tensor;
  json.BeginObject().Key("object").String("list").Key("model").String(response.model->name);
  json.Key("data").BeginArray();
  for (int64_t i = 0; i < embeddings.dim(0); ++i) {
    const std::span<const float> row = Row(embeddings, i);
    json.BeginObject().Key("object").String("embedding").Key("index").Int(i).Key("embedding");
    if (base64) {
      const std::string_view bytes(reinterpret_cast<const char*>(row.data()), row.size_bytes());
      json.Raw(absl::StrCat("\"", absl::Base64Escape(bytes), "\""));
    } else {
      WriteNumbers(row, json);
    }
    json.EndObject();
    RETURN_IF_ERROR(json.Count());
  }
  json.EndArray().Key("usage").BeginObject().Key("prompt_tokens").Int(response.usage.tokens);
  json.Key("total_tokens").Int(response.usage.tokens).EndObject().EndObject();
  return absl::OkStatus();
}

absl::StatusOr<ReplyWriter> DecodeEmbeddings(const TaskCall& call, InferRequest& request) {
  ASSIGN_OR_RETURN(const std::string format,
                   call.body.Get<std::string>("encoding_format", "float"));
  if (format != "float" && format != "base64") {
    return Invalid("\"encoding_format\" is %s; expected float or base64", Quoted(format));
  }
  ReadOptions(call.body, request.task);
  ASSIGN_OR_RETURN(const JsonValue* input, Member(call.body, "input"));
  const auto* list = input->As<JsonValue::Array>();
  if (list != nullptr && !list->empty() &&
      (list->front().As<int64_t>() || list->front().As<JsonValue::Array>())) {
    RETURN_IF_ERROR(AddTokenIds(*input, request));
  } else {
    ASSIGN_OR_RETURN(const Texts texts, ReadTexts(call.body, "input"));
    RETURN_IF_ERROR(AddInput(kTextInput, texts, request));
  }
  return [base64 = format == "base64"](const InferResponse& response, CountedJson& json) {
    return WriteEmbeddings(response, base64, json);
  };
}

}  // namespace

absl::StatusOr<HttpResponse> ListModels(Call& call) {
  std::vector<ModelVersionPtr> models;
  if (call.name.empty()) {
    models = call.api.ActiveModels();
  } else {
    ASSIGN_OR_RETURN(models.emplace_back(), call.api.Find(call.name, ""));
  }
  JsonWriter json;
  json.BeginObject().Key("object").String("list").Key("data").BeginArray();
  for (const ModelVersionPtr& model : models) WriteModel(model->name, model.get(), json);
  json.EndArray().Key("models").BeginArray();
  for (const ModelVersionPtr& model : models) json.String(model->name);
  return HttpResponse{.body = json.EndArray().EndObject().Take()};
}

absl::StatusOr<HttpResponse> DescribeModel(Call& call) {
  const std::string_view name = WithoutOrganization(call.name);
  RETURN_IF_ERROR(call.api.ModelReady(name, "").status());
  const ModelVersionPtr model = call.api.Find(name, "").value_or(nullptr);
  JsonWriter json;
  WriteModel(name, model.get(), json);
  return HttpResponse{.status = model != nullptr ? 200 : 503, .body = json.Take()};
}

void OpenAiEmbeddings(Call& call, const Respond& respond) {
  ServeTask(call, respond, kEmbedder, DecodeEmbeddings);
}

}  // namespace onnxd::rest
