#include "server/http/routes/error_forms.h"

#include "server/common/json_writer.h"
#include "server/servables/context_error.h"

namespace onnxd {

HttpResponse InForm(ErrorForm form, HttpResponse response) {
  if (form == ErrorForm::kPlain || response.error.ok()) return response;
  const bool by_client = response.status < 500;
  JsonWriter json;
  json.BeginObject().Key("error");
  if (form == ErrorForm::kTei) {
    json.String(response.error.message()).Key("error_type");
    json.String(by_client ? "Validation" : response.status == 503 ? "Overloaded" : "Backend");
  } else {
    json.BeginObject().Key("message").String(response.error.message());
    json.Key("type").String(by_client ? "invalid_request_error" : "server_error");
    json.Key("param").Raw("null").Key("code");
    json.Raw(response.status == 404           ? R"("model_not_found")"
             : response.status == 401         ? R"("invalid_api_key")"
             : IsContextError(response.error) ? R"("context_length_exceeded")"
                                              : "null");
    json.EndObject();
  }
  response.body = json.EndObject().Take();
  return response;
}

}  // namespace onnxd
