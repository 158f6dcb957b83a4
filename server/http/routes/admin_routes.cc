#include "server/http/routes/admin_routes.h"

#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/report_format.h"
#include "server/http/routes/json_reader.h"
#include "server/http/routes/multipart.h"
#include "server/store/findings.h"
#include "server/store/names.h"

namespace onnxd::rest {
namespace {

HttpResponse ReportResponse(const Call& call, const UploadResult& result) {
  const bool is_check = call.name.empty();
  const std::string host = Printable(call.request.Header("Host"));
  ReportView view{
      .subject = is_check ? "The model" : absl::StrCat("Model ", Quoted(call.name)),
      .name = is_check ? "model" : call.name,
      .endpoint = {
          .address = host, .tls = call.request.tls, .token = !call.caller.authorization.empty()}};
  if (is_check) {
    view.upload_command =
        absl::StrCat("curl -T model.onnx ",
                     ShellWord(absl::StrCat(call.request.tls ? "https://" : "http://", host,
                                            "/onnxd/v1/models/model")),
                     view.endpoint.token ? " -H \"Authorization: Bearer $ONNXD_ADMIN_TOKEN\"" : "");
  }
  const bool refused = !is_check && result.version == 0;
  HttpResponse response{.status = refused ? 422 : 200};
  if (absl::StartsWith(call.request.Header("Accept"), "text/plain") ||
      call.request.target.ends_with("?text")) {
    response.content_type = "text/plain; charset=utf-8";
    response.body = ReportText(result, view);
    return response;
  }
  JsonWriter json;
  json.BeginObject();
  // Every answer but a 200 has this.
  if (refused) json.Key("error").String(ErrorSummary(result.report.findings));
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

  void Finish(Respond respond) override {
    if (multipart_ && !multipart_->Finish().ok()) {
      state_->upload.reset();
      return respond(ErrorResponse(multipart_->Finish()));
    }
    RespondFromBackground(
        state_->call.api, respond, [state = state_]() -> absl::StatusOr<HttpResponse> {
          const Call& call = state->call;
          ASSIGN_OR_RETURN(const UploadResult result,
                           call.api.Commit(call.caller, std::move(state->upload)));
          return ReportResponse(call, result);
        });
  }

 private:
  struct State {
    Call call;
    std::unique_ptr<Upload> upload;
  };

  std::shared_ptr<State> state_;
  std::optional<MultipartReader> multipart_;
  int64_t received_ = 0;
};

Admission Receive(Call& call, absl::StatusOr<std::unique_ptr<Upload>> upload) {
  if (!upload.ok()) return ErrorResponse(upload.status());
  const int64_t promised = call.request.content_length.value_or(0);
  auto exchange = std::make_unique<UploadExchange>(std::move(call), *std::move(upload));
  if (Refusal refusal = exchange->Expect(promised)) return *std::move(refusal);
  return exchange;
}

}  // namespace

Admission UploadModel(Call call) {
  return Receive(call, call.api.BeginUpload(call.caller, call.name));
}

Admission CheckModel(Call call) { return Receive(call, call.api.BeginCheck(call.caller)); }

absl::StatusOr<HttpResponse> ListModels(Call& call) {
  ASSIGN_OR_RETURN(const std::vector<IndexEntry> index, call.api.ListModels(call.name));
  return HttpResponse{.body = IndexJson(index)};
}

absl::StatusOr<HttpResponse> DeleteModel(Call& call) {
  const std::optional<int64_t> version = VersionOfFolder(call.version);
  if (!version && !call.version.empty()) {
    return Invalid("the version is %s; expected a number above 0", Quoted(call.version));
  }
  ASSIGN_OR_RETURN(const std::vector<int64_t> removed,
                   call.api.Delete(call.caller, call.name, version.value_or(0)));
  return HttpResponse{.body = DeletionJson(call.name, removed)};
}

absl::StatusOr<HttpResponse> RollbackModel(Call& call) {
  ASSIGN_OR_RETURN(const JsonValue root, ParseOptionalJsonObject(call.body));
  ASSIGN_OR_RETURN(const int64_t* version, root.Optional<int64_t>("version"));
  ASSIGN_OR_RETURN(const bool* unpin, root.Optional<bool>("unpin"));
  const bool pin = unpin == nullptr || !*unpin;
  if (!pin && version != nullptr) return Invalid(R"(expected "version" or "unpin", but not both)");
  ASSIGN_OR_RETURN(const int64_t active,
                   pin ? call.api.Pin(call.caller, call.name, version == nullptr ? 0 : *version)
                       : call.api.Unpin(call.caller, call.name));
  return HttpResponse{.body = RollbackJson(call.name, active, pin)};
}

}  // namespace onnxd::rest
