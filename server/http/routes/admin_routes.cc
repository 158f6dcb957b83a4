#include "server/http/routes/admin_routes.h"

#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/admin.h"
#include "server/api/proto_json.h"
#include "server/api/report_format.h"
#include "server/common/json_reader.h"
#include "server/http/routes/multipart.h"
#include "server/store/names.h"

namespace onnxd::rest {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// The value of a parameter in the URL's query. It is empty for one that has no "=".
std::optional<std::string_view> QueryValue(const Call& call, std::string_view key) {
  using Pair = std::pair<std::string_view, std::string_view>;
  const Pair target = absl::StrSplit(call.request.target, absl::MaxSplits('?', 1));
  for (const std::string_view parameter : absl::StrSplit(target.second, '&')) {
    const Pair pair = absl::StrSplit(parameter, absl::MaxSplits('=', 1));
    if (pair.first == key) return pair.second;
  }
  return std::nullopt;
}

// The server as the caller has reached it.
Endpoint EndpointOf(const Call& call) {
  const std::string address = Printable(call.request.Header("Host"));
  const std::string host = address.ends_with(']') ? address : address.substr(0, address.rfind(':'));
  const int grpc_port = call.api.admin().grpc_port();
  return {.address = address,
          .grpc_address = grpc_port == 0 || host.empty() ? "" : absl::StrCat(host, ":", grpc_port),
          .tls = call.request.tls,
          .token = !call.caller.authorization.empty()};
}

// 0 if the path names none.
absl::StatusOr<int64_t> VersionInPath(const Call& call) {
  if (call.version.empty()) return 0;
  if (const std::optional<int64_t> version = VersionOfFolder(call.version)) return *version;
  return Invalid("the version is %s; expected a number above 0", Quoted(call.version));
}

HttpResponse ReportResponse(const Call& call, const v1::UploadModelResponse& result) {
  const bool is_check = call.verb->kind == AdminVerb::Kind::kCheck;
  ReportView view{.subject = is_check ? "The model" : absl::StrCat("Model ", Quoted(call.name)),
                  .name = is_check ? "model" : call.name,
                  .endpoint = EndpointOf(call)};
  if (is_check) {
    view.upload_command =
        absl::StrCat("curl -T model.onnx ",
                     ShellWord(absl::StrCat(call.request.tls ? "https://" : "http://",
                                            view.endpoint.address, "/onnxd/v1/models/model")),
                     view.endpoint.token ? " -H \"Authorization: Bearer $ONNXD_ADMIN_TOKEN\"" : "");
  }
  const bool refused = !is_check && result.version() == 0;
  HttpResponse response{.status = refused ? 422 : 200};
  if (absl::StartsWith(call.request.Header("Accept"), "text/plain") || QueryValue(call, "text")) {
    response.content_type = "text/plain; charset=utf-8";
    response.body = ReportText(result, view);
    return response;
  }
  JsonWriter json;
  json.BeginObject();
  // Every response other than a 200 has an "error" member.
  if (refused) json.Key("error").String(result.error());
  WriteResultMembers(result, view, json);
  response.body = json.EndObject().Take();
  return response;
}

class UploadExchange final : public Exchange {
 public:
  UploadExchange(Call call, std::unique_ptr<Upload> upload)
      : state_(std::make_shared<State>(std::move(call), std::move(upload))) {
    const std::string boundary =
        MultipartReader::BoundaryOf(state_->call.request.Header("Content-Type"));
    if (!boundary.empty()) multipart_.emplace(boundary, *state_->upload);
  }

  Refusal Expect(int64_t total_bytes) {
    const absl::Status status = state_->upload->Announce(total_bytes);
    return status.ok() ? Refusal() : ErrorResponse(status, 413);
  }

  Refusal Append(std::string_view piece) override {
    received_ += std::ssize(piece);
    if (Refusal refusal = Expect(received_)) return refusal;
    const absl::Status status =
        multipart_ ? multipart_->Append(piece) : state_->upload->Append(piece);
    return status.ok() ? Refusal() : ErrorResponse(status);
  }

  bool AppendMayBlock() const override { return true; }

  void Finish(Respond respond) override {
    if (multipart_ && !multipart_->Finish().ok()) {
      state_->upload.reset();
      return respond(ErrorResponse(multipart_->Finish()));
    }
    RespondFromBackground(
        state_->call.api, respond, [state = state_]() -> absl::StatusOr<HttpResponse> {
          const Call& call = state->call;
          ASSIGN_OR_RETURN(
              const v1::UploadModelResponse result,
              call.api.admin().Commit(call.caller, *call.verb, std::move(state->upload),
                                      {.cancelled = &state->cancelled}, /*with_example=*/true));
          return ReportResponse(call, result);
        });
  }

  void Cancel() override { state_->cancelled = true; }

 private:
  struct State {
    Call call;
    std::unique_ptr<Upload> upload;
    std::atomic<bool> cancelled = false;
  };

  std::shared_ptr<State> state_;
  std::optional<MultipartReader> multipart_;
  int64_t received_ = 0;
};

// Sets `field` to the member of `body` that has its name, if there is one.
absl::Status SetFromJson(const JsonValue& body, const FieldDescriptor* field, Message& request) {
  const google::protobuf::Reflection& reflection = *request.GetReflection();
  const auto set = [&]<typename T>(auto setter) {
    ASSIGN_OR_RETURN(const T* value, body.Optional<T>(field->name()));
    if (value != nullptr) setter(*value);
    return absl::OkStatus();
  };
  switch (field->is_repeated() ? FieldDescriptor::CPPTYPE_MESSAGE : field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return set.operator()<bool>([&](bool value) { reflection.SetBool(&request, field, value); });
    case FieldDescriptor::CPPTYPE_INT64:
      return set.operator()<int64_t>(
          [&](int64_t value) { reflection.SetInt64(&request, field, value); });
    case FieldDescriptor::CPPTYPE_STRING:
      return set.operator()<std::string>(
          [&](const std::string& value) { reflection.SetString(&request, field, value); });
    default:
      if (body.Find(field->name()) == nullptr) return absl::OkStatus();
      return Unsupported("%s can be set only over gRPC", Quoted(field->name()));
  }
}

absl::Status FillRequest(const Call& call, Message& request) {
  const google::protobuf::Reflection& reflection = *request.GetReflection();
  const google::protobuf::Descriptor& type = *request.GetDescriptor();
  if (call.request.method == "POST") {
    ASSIGN_OR_RETURN(const JsonValue body, ParseOptionalJsonObject(call.body));
    for (int i = 0; i < type.field_count(); ++i) {
      if (type.field(i)->name() == "name" && !call.name.empty()) continue;
      RETURN_IF_ERROR(SetFromJson(body, type.field(i), request));
    }
  }
  if (!call.name.empty()) reflection.SetString(&request, type.FindFieldByName("name"), call.name);
  if (!call.version.empty()) {
    ASSIGN_OR_RETURN(const int64_t version, VersionInPath(call));
    reflection.SetInt64(&request, type.FindFieldByName("version"), version);
  }
  const auto is_set = [&](std::string_view name) {
    return !name.empty() && reflection.HasField(request, type.FindFieldByName(name));
  };
  const auto& [one, other] = call.verb->exclusive_fields;
  if (!is_set(one) || !is_set(other)) return absl::OkStatus();
  return Invalid("expected %s or %s, but not both", Quoted(one), Quoted(other));
}

}  // namespace

Admission ReceiveModel(Call call) {
  int percent = 0;
  if (const auto text = QueryValue(call, "canary");
      text && (!absl::SimpleAtoi(*text, &percent) || percent == 0)) {
    return ErrorResponse(
        Invalid("canary is %s; expected a percentage from 1 to 99", Quoted(*text)));
  }
  const std::optional<std::string_view> text = QueryValue(call, "shadow");
  bool shadow = text.has_value();
  if (shadow && !text->empty() && !absl::SimpleAtob(*text, &shadow)) {
    return ErrorResponse(Invalid("shadow is %s; expected true or false", Quoted(*text)));
  }
  auto upload = call.api.admin().BeginUpload(call.caller, *call.verb, call.name, percent, shadow);
  if (!upload.ok()) return ErrorResponse(upload.status());
  const int64_t announced = call.request.content_length.value_or(0);
  auto exchange = std::make_unique<UploadExchange>(std::move(call), *std::move(upload));
  if (Refusal refusal = exchange->Expect(announced)) return *std::move(refusal);
  return exchange;
}

absl::StatusOr<HttpResponse> ModelExample(Call& call) {
  ASSIGN_OR_RETURN(const int64_t version, VersionInPath(call));
  ASSIGN_OR_RETURN(
      const v1::GetExampleResponse found,
      call.api.admin().examples().Get(call.name, version, {.cancelled = call.cancelled}));
  JsonWriter json;
  json.BeginObject().Key("name").String(call.name).Key("version").Int(found.version());
  WriteExampleMembers(MakeSnippets(call.name, version, found.example(), EndpointOf(call)),
                      found.example(), json);
  return HttpResponse{.body = json.EndObject().Take()};
}

absl::StatusOr<HttpResponse> CallAdminVerb(Call& call) {
  const std::unique_ptr<Message> request = call.verb->NewRequest();
  const std::unique_ptr<Message> response = call.verb->NewResponse();
  RETURN_IF_ERROR(FillRequest(call, *request));
  RETURN_IF_ERROR(call.api.admin().Call(call.caller, *call.verb, *request, *response));
  return HttpResponse{.body = ToJson(*response)};
}

}  // namespace onnxd::rest
