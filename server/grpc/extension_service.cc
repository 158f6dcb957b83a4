// The RPCs of Triton's extensions for trace settings, log settings and shared memory.
#include "inference.pb.h"
#include "server/api/settings_calls.h"
#include "server/api/shared_memory.h"
#include "server/grpc/router.h"

namespace onnxd {
namespace {

namespace oip = inference;
using grpc::ByteBuffer;

// These requests hold only a few names.
constexpr int64_t kMaxRequestBytes = 16 << 10;

absl::Status TraceSettingRpc(Api& api, const Caller& caller, const oip::TraceSettingRequest& in,
                             oip::TraceSettingResponse& out) {
  TraceSettingTexts changes;
  for (const auto& [key, setting] : in.settings()) {
    changes[key].assign(setting.value().begin(), setting.value().end());
  }
  ASSIGN_OR_RETURN(const TraceSettingTexts settings,
                   CallTraceSettings(api, caller, in.model_name(), changes));
  for (const auto& [key, values] : settings) {
    (*out.mutable_settings())[key].mutable_value()->Add(values.begin(), values.end());
  }
  return absl::OkStatus();
}

absl::Status LogSettingsRpc(Api& api, const Caller& caller, const oip::LogSettingsRequest& in,
                            oip::LogSettingsResponse& out) {
  LogSettingValues changes;
  for (const auto& [key, value] : in.settings()) {
    if (value.has_bool_param()) changes[key] = value.bool_param();
    if (value.has_uint32_param()) changes[key] = value.uint32_param();
    if (value.has_string_param()) changes[key] = value.string_param();
  }
  ASSIGN_OR_RETURN(const LogSettingValues settings, CallLogSettings(api, caller, changes));
  for (const auto& [key, value] : settings) {
    oip::LogSettingsResponse::SettingValue& setting = (*out.mutable_settings())[key];
    if (const auto* flag = std::get_if<bool>(&value)) setting.set_bool_param(*flag);
    if (const auto* number = std::get_if<uint32_t>(&value)) setting.set_uint32_param(*number);
    if (const auto* text = std::get_if<std::string>(&value)) setting.set_string_param(*text);
  }
  return absl::OkStatus();
}

absl::Status StatusRpc(Api& api, const Caller&, const oip::SystemSharedMemoryStatusRequest& in,
                       oip::SystemSharedMemoryStatusResponse& out) {
  ASSIGN_OR_RETURN(const SharedMemory* memory, IfAllowed(api.shared_memory()));
  ASSIGN_OR_RETURN(const std::vector<SharedRegionPtr> regions, memory->List(in.name()));
  for (const SharedRegionPtr& region : regions) {
    const SharedRegion::Spec& spec = region->spec();
    auto& status = (*out.mutable_regions())[spec.name];
    status.set_name(spec.name);
    status.set_key(spec.key);
    status.set_offset(spec.offset);
    status.set_byte_size(spec.byte_size);
  }
  return absl::OkStatus();
}

absl::Status RegisterRpc(Api& api, const Caller& caller,
                         const oip::SystemSharedMemoryRegisterRequest& in,
                         oip::SystemSharedMemoryRegisterResponse&) {
  ASSIGN_OR_RETURN(SharedMemory* const memory, IfAllowed(api.shared_memory()));
  return memory->Register(caller, {in.name(), in.key(), in.offset(), in.byte_size()});
}

absl::Status UnregisterRpc(Api& api, const Caller& caller,
                           const oip::SystemSharedMemoryUnregisterRequest& in,
                           oip::SystemSharedMemoryUnregisterResponse&) {
  ASSIGN_OR_RETURN(SharedMemory* const memory, IfAllowed(api.shared_memory()));
  memory->Unregister(caller, in.name());
  return absl::OkStatus();
}

absl::Status CudaUnregisterRpc(Api& api, const Caller&,
                               const oip::CudaSharedMemoryUnregisterRequest& in,
                               oip::CudaSharedMemoryUnregisterResponse&) {
  return UnregisterCudaMemory(api.shared_memory(), in.name());
}

// Unlike Router::Add, it gives `handle` the whole caller, since a settings call turns out to be an
// admin call only once it has been parsed.
template <typename Request, typename Response>
void Add(Api& api, Router& router, std::string_view method, Privilege needed,
         absl::Status (*handle)(Api&, const Caller&, const Request&, Response&)) {
  router.AddSimple(absl::StrCat("/inference.GRPCInferenceService/", method), needed,
                   [&api, handle](const RpcCall& call, ByteBuffer& in, ByteBuffer& out) {
                     Request request;
                     Response response;
                     ASSIGN_OR_RETURN(const Reservation memory,
                                      Parse(in, request, kMaxRequestBytes));
                     RETURN_IF_ERROR(handle(api, call.AdminCaller(), request, response));
                     ASSIGN_OR_RETURN(out, Serialize(response));
                     return absl::OkStatus();
                   });
}

}  // namespace

void AddExtensionService(Api& api, Router& router) {
  using enum Privilege;
  Add(api, router, "TraceSetting", kInference, TraceSettingRpc);
  Add(api, router, "LogSettings", kInference, LogSettingsRpc);
  Add(api, router, "SystemSharedMemoryStatus", kInference, StatusRpc);
  Add(api, router, "SystemSharedMemoryRegister", kAdmin, RegisterRpc);
  Add(api, router, "SystemSharedMemoryUnregister", kAdmin, UnregisterRpc);
  Add(api, router, "CudaSharedMemoryUnregister", kInference, CudaUnregisterRpc);
}

}  // namespace onnxd
