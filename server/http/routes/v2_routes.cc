#include "server/http/routes/v2_routes.h"

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "inference.pb.h"
#include "server/api/admin.h"
#include "server/api/proto_json.h"
#include "server/api/transfer_gate.h"
#include "server/api/wire_tensor.h"
#include "server/api/worker_pool.h"
#include "server/common/json_reader.h"
#include "server/common/json_writer.h"
#include "server/http/routes/infer_json.h"
#include "server/metrics/call_record.h"

namespace onnxd::rest {
namespace {

template <typename Out>
absl::StatusOr<HttpResponse> Describe(Call& call,
                                      absl::Status (Api::*describe)(std::string_view,
                                                                    std::string_view, Out&)) {
  Out message;
  RETURN_IF_ERROR((call.api.*describe)(call.name, call.version, message));
  return HttpResponse{.body = ToJson(message)};
}

absl::Status DecodeInfer(Call& call, InferRequest& request, ReplyForm& form) {
  const std::string_view header = call.request.Header(kJsonSizeHeader);
  if (header.empty()) return DecodeInferBody(call.body, std::nullopt, request, form);
  int64_t json_size = 0;
  if (!absl::SimpleAtoi(header, &json_size) || json_size < 0) {
    return Invalid("%s is %s; expected a number of bytes", kJsonSizeHeader, Quoted(header));
  }
  if (json_size > 0) return DecodeInferBody(call.body, json_size, request, form);
  ASSIGN_OR_RETURN(const ModelVersionPtr model, call.api.Find(call.name, call.version));
  return DecodeRawBody(call.body, model->config(), request, form);
}

absl::Status ReserveText(Call& call, const InferRequest& request, const ReplyForm& form) {
  // A short request's text is not worth counting.
  if (std::ssize(call.body) <= TransferGate::kLargeBytes) return absl::OkStatus();
  ASSIGN_OR_RETURN(call.memory.emplace_back(), ReserveCharacters(request.inputs));
  ASSIGN_OR_RETURN(call.memory.emplace_back(),
                   Reservation::Make(form.id ? std::ssize(*form.id) : 0));
  return absl::OkStatus();
}

absl::StatusOr<HttpResponse> EncodeInfer(const absl::StatusOr<InferResponse>& result,
                                         const ReplyForm& form) {
  RETURN_IF_ERROR(result.status());
  ASSIGN_OR_RETURN(
      EncodedReply reply,
      EncodeInferReply(result->model->name, absl::StrCat(result->model->version), result->outputs,
                       form, result->model->config().ensemble != nullptr));
  HttpResponse response{.body = std::move(reply.body), .memory = std::move(reply.memory)};
  if (reply.json_size) {
    response.content_type = "application/octet-stream";
    response.headers.emplace_back(kJsonSizeHeader, absl::StrCat(*reply.json_size));
  }
  return response;
}

void Submit(Call& call, const Respond& respond, InferRequest&& request, ReplyForm&& form) {
  const SharedTensors shared = form.shared;
  auto done = [&call, respond,
               form = std::move(form)](absl::StatusOr<InferResponse> result) mutable {
    const bool compressed = !call.request.Header("Accept-Encoding").empty();
    if (!result.ok() || !IsSlowToEncode(result->outputs, form, compressed)) {
      return respond(ResponseOrError(EncodeInfer(result, form)));
    }
    call.api.codec_threads().Run(
        [respond, form = std::move(form), result = std::move(result)]() mutable {
          // The outputs are freed before the reply is compressed.
          HttpResponse response =
              ResponseOrError(EncodeInfer(std::exchange(result, absl::CancelledError()), form));
          respond(std::move(response));
        });
  };
  InferWithSharedTensors(call.api, shared, std::move(request), std::move(done));
}

void DecodeAndInfer(Call& call, const Respond& respond) {
  InferRequest request{.model_name = call.name,
                       .model_version = call.version,
                       .control = {.cancelled = call.cancelled},
                       .trace = {call.request.record}};
  ReplyForm form;
  request.malformed = DecodeInfer(call, request, form);
  if (request.malformed.ok()) request.malformed = ReserveText(call, request, form);
  if (CallRecord* record = call.request.record.get()) {
    record->BeginInference(call.name, call.version, form.id.value_or(""));
  }
  if (!form.shared.IsSlowToRead())
    return Submit(call, respond, std::move(request), std::move(form));
  call.api.codec_threads().Run(
      [&call, respond, request = std::move(request), form = std::move(form)]() mutable {
        Submit(call, respond, std::move(request), std::move(form));
      });
}

absl::StatusOr<LoadOverrides> ReadOverrides(std::string_view body) {
  ASSIGN_OR_RETURN(const JsonValue root, ParseOptionalJsonObject(body));
  ASSIGN_OR_RETURN(const auto* parameters, root.Optional<JsonValue::Object>("parameters"));
  LoadOverrides overrides;
  if (parameters == nullptr) return overrides;
  for (const auto& [key, value] : *parameters) {
    ASSIGN_OR_RETURN(const std::string* text, root.Find("parameters")->Required<std::string>(key));
    const bool is_file = key.starts_with("file:");
    std::string content = is_file ? "" : *text;
    if (is_file && !absl::Base64Unescape(*text, &content)) {
      return Invalid("the parameter %s is not base64", Quoted(key));
    }
    RETURN_IF_ERROR(SetLoadParameter(key, std::move(content), overrides));
  }
  return overrides;
}

}  // namespace

absl::StatusOr<HttpResponse> Live(Call&) { return HttpResponse{.body = R"({"live":true})"}; }

absl::StatusOr<HttpResponse> Ready(Call& call) {
  if (call.api.Ready()) return HttpResponse{.body = R"({"live":true,"ready":true})"};
  return HttpResponse{.status = 503, .body = R"({"live":true,"ready":false})"};
}

absl::StatusOr<HttpResponse> Metrics(Call& call) {
  return HttpResponse{.content_type = "text/plain; version=0.0.4; charset=utf-8",
                      .body = call.api.MetricsText()};
}

absl::StatusOr<HttpResponse> ServerMetadata(Call& call) {
  inference::ServerMetadataResponse message;
  call.api.ServerMetadata(message);
  return HttpResponse{.body = ToJson(message)};
}

absl::StatusOr<HttpResponse> ModelReady(Call& call) {
  ASSIGN_OR_RETURN(const bool ready, call.api.ModelReady(call.name, call.version));
  JsonWriter json;
  json.BeginObject().Key("name").String(call.name).Key("ready").Bool(ready).EndObject();
  return HttpResponse{.status = ready ? 200 : 503, .body = json.Take()};
}

absl::StatusOr<HttpResponse> ModelMetadata(Call& call) {
  return Describe(call, &Api::ModelMetadata);
}
absl::StatusOr<HttpResponse> ModelConfig(Call& call) { return Describe(call, &Api::ModelConfig); }
absl::StatusOr<HttpResponse> ModelStatistics(Call& call) {
  return Describe(call, &Api::ModelStatistics);
}

absl::StatusOr<HttpResponse> RepositoryIndex(Call& call) {
  ASSIGN_OR_RETURN(const JsonValue root, ParseOptionalJsonObject(call.body));
  ASSIGN_OR_RETURN(const bool* ready, root.Optional<bool>("ready"));
  inference::RepositoryIndexResponse index;
  call.api.RepositoryIndex(ready != nullptr && *ready, index);
  JsonWriter json;
  json.BeginArray();
  for (const auto& model : index.models()) {
    json.BeginObject().Key("name").String(model.name());
    if (!model.version().empty()) json.Key("version").String(model.version());
    json.Key("state").String(model.state()).Key("reason").String(model.reason()).EndObject();
  }
  return HttpResponse{.body = json.EndArray().Take()};
}

void Infer(Call& call, const Respond& respond) {
  if (call.request.Header(kJsonSizeHeader) != "0") return DecodeAndInfer(call, respond);
  // A raw body can be decoded only with the model's config.
  call.api.AwaitDescription(call.name, call.version, {.cancelled = call.cancelled},
                            [&call, respond](const absl::Status& status) {
                              status.ok() ? DecodeAndInfer(call, respond)
                                          : respond(ErrorResponse(status));
                            });
}

absl::StatusOr<HttpResponse> Load(Call& call) {
  // The parsed text, and the files decoded from it.
  ASSIGN_OR_RETURN(const Reservation memory, Reservation::Make(2 * std::ssize(call.body)));
  ASSIGN_OR_RETURN(const LoadOverrides overrides, ReadOverrides(call.body));
  RETURN_IF_ERROR(call.api.admin().Load(call.caller, call.name, overrides));
  return HttpResponse{.body = "{}"};
}

absl::StatusOr<HttpResponse> Unload(Call& call) {
  ASSIGN_OR_RETURN(const JsonValue root, ParseOptionalJsonObject(call.body));
  const JsonValue* parameters = root.Find("parameters");
  const bool dependents =
      parameters != nullptr && parameters->Get<bool>("unload_dependents", false).value_or(false);
  RETURN_IF_ERROR(call.api.admin().Unload(call.caller, call.name, dependents));
  return HttpResponse{.body = "{}"};
}

}  // namespace onnxd::rest
