// Plain text generation: Triton's generate extension, and Hugging Face's inference API.
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/http/tasks/task_json.h"
#include "server/http/tasks/task_routes.h"

namespace onnxd::rest {
namespace {

// As in a V2 request, unknown members are ignored.
absl::Status ReadTritonOptions(const JsonValue& object, InferRequest& request) {
  for (const auto& [key, value] : *object.As<JsonValue::Object>()) {
    if (const auto* whole = value.As<int64_t>()) {
      RETURN_IF_ERROR(request.SetParameter(key, *whole));
    } else {
      request.task.Set(key, value);
    }
  }
  return absl::OkStatus();
}

// The same object is a whole reply, or one event.
void WriteTritonReply(const std::string* id, const InferResponse& response, JsonWriter& json) {
  json.BeginObject();
  if (id != nullptr) json.Key("id").String(*id);
  json.Key("model_name").String(response.model->name);
  json.Key("model_version").String(absl::StrCat(response.model->version));
  json.Key(kGeneratedTextOutput).String(TextOf(response, kGeneratedTextOutput));
  if (const std::string_view reason = TextOf(response, kFinishReasonOutput); !reason.empty()) {
    json.Key(kFinishReasonOutput).String(reason);
  }
  if (const std::string_view logprobs = TextOf(response, kLogprobsOutput); !logprobs.empty()) {
    json.Key(kLogprobsOutput).Raw(logprobs);
  }
  json.EndObject();
}

absl::StatusOr<TaskReply> DecodeTriton(bool streams, const TaskCall& call, InferRequest& request) {
  RETURN_IF_ERROR(ReadTritonOptions(call.body, request));
  ASSIGN_OR_RETURN(const auto* parameters, call.body.Optional<JsonValue::Object>("parameters"));
  if (parameters != nullptr) {
    RETURN_IF_ERROR(ReadTritonOptions(*call.body.Find("parameters"), request));
  }
  ASSIGN_OR_RETURN(const std::string* prompt, call.body.Required<std::string>(kPromptInput));
  RETURN_IF_ERROR(AddInput(kPromptInput, {*prompt}, request));
  ASSIGN_OR_RETURN(const std::string* id, call.body.Optional<std::string>("id"));
  // Each event repeats it.
  constexpr size_t kMaxIdBytes = 1024;
  if (id != nullptr && id->size() > kMaxIdBytes) {
    return Invalid("\"id\" has %d bytes; expected at most %d", id->size(), kMaxIdBytes);
  }
  if (!streams) {
    return ReplyWriter([id](const InferResponse& response, CountedJson& json) {
      WriteTritonReply(id, response, json);
      return json.Count();
    });
  }
  return EventWriter([id](const InferResponse& piece, bool /*last*/, Events& events) {
    JsonWriter json;
    WriteTritonReply(id, piece, json);
    events.Add(json.text());
    return absl::OkStatus();
  });
}

absl::Status ReadHubParameters(const JsonValue& parameters, TaskOptions& options) {
  for (const auto& [key, value] : *parameters.As<JsonValue::Object>()) {
    if (value.As<std::nullptr_t>() != nullptr || key == "return_full_text") continue;
    const bool is_off = value.As<bool>() != nullptr && !*value.As<bool>();
    // `truncate` would cut the prompt. A feature that is off, such as `details`, is not missed.
    if (key == "truncate" || !(options.Set(key, value) || is_off)) {
      return Invalid("the parameter %s is not supported for generation", Quoted(key));
    }
  }
  return absl::OkStatus();
}

}  // namespace

void TritonGenerate(Call& call, const Respond& respond) {
  ServeTask(call, respond, kGenerator, std::bind_front(DecodeTriton, /*streams=*/false));
}

void TritonGenerateStream(Call& call, const Respond& respond) {
  ServeTask(call, respond, kGenerator, std::bind_front(DecodeTriton, /*streams=*/true));
}

absl::StatusOr<TaskReply> DecodeHubGeneration(const TaskCall& call, InferRequest& request) {
  ASSIGN_OR_RETURN(const std::string* prompt, call.body.Required<std::string>("inputs"));
  RETURN_IF_ERROR(AddInput(kPromptInput, {*prompt}, request));
  bool echoes = false;
  ASSIGN_OR_RETURN(const auto* members, call.body.Optional<JsonValue::Object>("parameters"));
  if (members != nullptr) {
    const JsonValue& parameters = *call.body.Find("parameters");
    RETURN_IF_ERROR(ReadHubParameters(parameters, request.task));
    ASSIGN_OR_RETURN(echoes, parameters.Get("return_full_text", false));
  }
  const std::string_view start = echoes ? std::string_view(*prompt) : "";
  ASSIGN_OR_RETURN(const bool streams, call.body.Get("stream", false));
  if (!streams) {
    return ReplyWriter([start](const InferResponse& response, CountedJson& json) {
      json.BeginArray().BeginObject().Key("generated_text");
      json.String(absl::StrCat(start, TextOf(response, kGeneratedTextOutput)));
      json.EndObject().EndArray();
      return json.Count();
    });
  }
  return EventWriter([start, whole = std::string()](const InferResponse& piece, bool last,
                                                    Events& events) mutable {
    const std::string_view text = TextOf(piece, kGeneratedTextOutput);
    whole += text;
    JsonWriter json;
    json.BeginObject().Key("token").BeginObject().Key("text").String(text);
    json.Key("special").Bool(false).EndObject().Key("generated_text");
    (last ? json.String(absl::StrCat(start, whole)) : json.Raw("null")).EndObject();
    events.Add(json.text());
    return absl::OkStatus();
  });
}

}  // namespace onnxd::rest
