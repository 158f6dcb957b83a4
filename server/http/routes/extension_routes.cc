#include "server/http/routes/extension_routes.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/settings_calls.h"
#include "server/api/shared_memory.h"
#include "server/common/json_reader.h"
#include "server/common/json_writer.h"

namespace onnxd::rest {
namespace {

absl::StatusOr<JsonValue::Object> ChangesOf(const Call& call) {
  constexpr size_t kMaxBytes = 16 << 10;
  if (call.request.method != "POST") return JsonValue::Object();
  if (call.body.size() > kMaxBytes) return Invalid("expected at most %d bytes", kMaxBytes);
  ASSIGN_OR_RETURN(const JsonValue root, ParseOptionalJsonObject(call.body));
  return *root.As<JsonValue::Object>();
}

absl::Status AppendTexts(const JsonValue& value, std::vector<std::string>& texts) {
  if (const auto* items = value.As<JsonValue::Array>()) {
    for (const JsonValue& item : *items) RETURN_IF_ERROR(AppendTexts(item, texts));
  } else if (const auto* text = value.As<std::string>()) {
    texts.push_back(*text);
  } else if (const auto* number = value.As<int64_t>()) {
    texts.push_back(absl::StrCat(*number));
  } else if (value.As<std::nullptr_t>() == nullptr) {
    return Invalid("expected a string, but got %s", value.KindName());
  }
  return absl::OkStatus();
}

LogSettingValue ToLogSetting(const JsonValue& value) {
  if (const auto* flag = value.As<bool>()) return *flag;
  if (const auto* text = value.As<std::string>()) return *text;
  const auto* number = value.As<int64_t>();
  if (number != nullptr && std::in_range<uint32_t>(*number)) return static_cast<uint32_t>(*number);
  return {};
}

absl::StatusOr<uint64_t> ReadSize(const JsonValue& root, std::string_view key, bool required) {
  if (!required && root.Find(key) == nullptr) return 0;
  ASSIGN_OR_RETURN(const int64_t* size, root.Required<int64_t>(key));
  if (*size < 0) return Invalid("%s is %d; expected 0 or more", key, *size);
  return *size;
}

}  // namespace

absl::StatusOr<HttpResponse> TraceSettingsRoute(Call& call) {
  ASSIGN_OR_RETURN(const JsonValue::Object members, ChangesOf(call));
  TraceSettingTexts changes;
  for (const auto& [key, value] : members) {
    RETURN_IF_ERROR(At("trace setting " + Quoted(key), AppendTexts(value, changes[key])));
  }
  ASSIGN_OR_RETURN(const TraceSettingTexts settings,
                   CallTraceSettings(call.api, call.caller, call.name, changes));
  JsonWriter json;
  json.BeginObject();
  for (const auto& [key, values] : settings) {
    const bool is_list = key == "trace_level";
    json.Key(key);
    if (is_list) json.BeginArray();
    for (const std::string& value : values) json.String(value);
    if (is_list) json.EndArray();
  }
  return HttpResponse{.body = json.EndObject().Take()};
}

absl::StatusOr<HttpResponse> LogSettingsRoute(Call& call) {
  ASSIGN_OR_RETURN(const JsonValue::Object members, ChangesOf(call));
  LogSettingValues changes;
  for (const auto& [key, value] : members) {
    if (value.As<std::nullptr_t>() == nullptr) changes[key] = ToLogSetting(value);
  }
  ASSIGN_OR_RETURN(const LogSettingValues settings,
                   CallLogSettings(call.api, call.caller, changes));
  JsonWriter json;
  json.BeginObject();
  for (const auto& [key, value] : settings) {
    json.Key(key);
    if (const auto* flag = std::get_if<bool>(&value)) json.Bool(*flag);
    if (const auto* number = std::get_if<uint32_t>(&value)) json.Int(*number);
    if (const auto* text = std::get_if<std::string>(&value)) json.String(*text);
  }
  return HttpResponse{.body = json.EndObject().Take()};
}

absl::StatusOr<HttpResponse> SharedMemoryStatus(Call& call) {
  ASSIGN_OR_RETURN(const SharedMemory* memory, IfAllowed(call.api.shared_memory()));
  ASSIGN_OR_RETURN(const std::vector<SharedRegionPtr> regions, memory->List(call.name));
  JsonWriter json;
  json.BeginArray();
  for (const SharedRegionPtr& region : regions) {
    const SharedRegion::Spec& spec = region->spec();
    json.BeginObject().Key("name").String(spec.name).Key("key").String(spec.key);
    json.Key("offset").Uint(spec.offset).Key("byte_size").Uint(spec.byte_size).EndObject();
  }
  return HttpResponse{.body = json.EndArray().Take()};
}

absl::StatusOr<HttpResponse> RegisterSharedMemory(Call& call) {
  ASSIGN_OR_RETURN(SharedMemory* const memory, IfAllowed(call.api.shared_memory()));
  ASSIGN_OR_RETURN(const JsonValue root, ParseJsonObject(call.body));
  ASSIGN_OR_RETURN(const std::string* key, root.Required<std::string>("key"));
  ASSIGN_OR_RETURN(const uint64_t offset, ReadSize(root, "offset", /*required=*/false));
  ASSIGN_OR_RETURN(const uint64_t size, ReadSize(root, "byte_size", /*required=*/true));
  RETURN_IF_ERROR(memory->Register(call.caller, {call.name, *key, offset, size}));
  return HttpResponse{.body = "{}"};
}

absl::StatusOr<HttpResponse> UnregisterSharedMemory(Call& call) {
  ASSIGN_OR_RETURN(SharedMemory* const memory, IfAllowed(call.api.shared_memory()));
  memory->Unregister(call.caller, call.name);
  return HttpResponse{.body = "{}"};
}

absl::StatusOr<HttpResponse> UnregisterAllCudaMemory(Call& call) {
  RETURN_IF_ERROR(UnregisterCudaMemory(call.api.shared_memory(), ""));
  return HttpResponse{.body = "{}"};
}

}  // namespace onnxd::rest
