// inference.GRPCInferenceService.
#include "inference.pb.h"
#include "server/api/admin.h"
#include "server/api/worker_pool.h"
#include "server/grpc/infer_calls.h"
#include "server/grpc/parsed_request.h"
#include "server/grpc/router.h"
#include "server/metrics/call_record.h"

namespace onnxd {
namespace {

namespace oip = inference;
using grpc::ByteBuffer;

std::string MethodPath(std::string_view method) {
  return absl::StrCat("/inference.GRPCInferenceService/", method);
}

// These calls only wait, so their deadlines are enough.
constexpr std::atomic<bool> kNeverCancelled = false;

// An RPC about the model that the request names, answered by `handle(request, response)` once
// Api::AwaitModel allows or, if it `describes` the model's tensors, Api::AwaitDescription.
template <typename Request, typename Response, bool describes = false, typename Handle>
void AddModelRpc(Api& api, Router& router, std::string_view method, Handle handle) {
  struct Parsed {
    Request request;
    Reservation memory;
  };
  const auto answer = [handle](const Request& request, ByteBuffer& out) {
    Response response;
    RETURN_IF_ERROR(handle(request, response));
    ASSIGN_OR_RETURN(out, Serialize(response));
    return absl::OkStatus();
  };
  router.AddRaw(MethodPath(method), Privilege::kInference,
                [&api, answer](RpcCall& call, ByteBuffer& in, ByteBuffer& out) {
                  grpc::ServerUnaryReactor* reactor = call.context.DefaultReactor();
                  const auto parsed = std::make_shared<Parsed>();
                  absl::StatusOr<Reservation> memory =
                      Parse(in, parsed->request, call.options.max_request_bytes);
                  if (!memory.ok()) {
                    reactor->Finish(ToGrpc(memory.status()));
                    return reactor;
                  }
                  parsed->memory = *std::move(memory);
                  if (call.record != nullptr) {
                    call.record->NameModel(parsed->request.name(), parsed->request.version());
                  }
                  auto then = [answer, parsed, reactor, &out](const absl::Status& status) {
                    reactor->Finish(ToGrpc(status.ok() ? answer(parsed->request, out) : status));
                  };
                  const Request& request = parsed->request;
                  if (describes && !request.name().empty()) {
                    api.AwaitDescription(request.name(), request.version(),
                                         ControlOf(call.context, kNeverCancelled), std::move(then));
                  } else {
                    api.AwaitModel(request.name(), request.version(), std::move(then));
                  }
                  return reactor;
                });
}

void AddDescriptions(Api& api, Router& router) {
  router.Add<oip::ServerLiveRequest, oip::ServerLiveResponse>(
      MethodPath("ServerLive"), Privilege::kNone, [](const Caller&, auto&, auto& out) {
        out.set_live(true);
        return absl::OkStatus();
      });
  router.Add<oip::ServerReadyRequest, oip::ServerReadyResponse>(
      MethodPath("ServerReady"), Privilege::kNone, [&api](const Caller&, auto&, auto& out) {
        out.set_ready(api.Ready());
        return absl::OkStatus();
      });
  AddModelRpc<oip::ModelReadyRequest, oip::ModelReadyResponse>(
      api, router, "ModelReady", [&api](auto& in, auto& out) {
        const absl::StatusOr<bool> ready = api.ModelReady(in.name(), in.version());
        out.set_ready(ready.value_or(false));
        return ready.status();
      });
  router.Add<oip::ServerMetadataRequest, oip::ServerMetadataResponse>(
      MethodPath("ServerMetadata"), Privilege::kInference, [&api](const Caller&, auto&, auto& out) {
        api.ServerMetadata(out);
        return absl::OkStatus();
      });
  AddModelRpc<oip::ModelMetadataRequest, oip::ModelMetadataResponse, true>(
      api, router, "ModelMetadata",
      [&api](auto& in, auto& out) { return api.ModelMetadata(in.name(), in.version(), out); });
  AddModelRpc<oip::ModelConfigRequest, oip::ModelConfigResponse, true>(
      api, router, "ModelConfig", [&api](auto& in, auto& out) {
        return api.ModelConfig(in.name(), in.version(), *out.mutable_config());
      });
  AddModelRpc<oip::ModelStatisticsRequest, oip::ModelStatisticsResponse>(
      api, router, "ModelStatistics",
      [&api](auto& in, auto& out) { return api.ModelStatistics(in.name(), in.version(), out); });
}

// Returns the model's name. For KServe's clients, which send it in the other field, it also fills
// the response's name.
std::string NameOf(const auto& request, auto& response) {
  if (!request.model_name().empty()) return request.model_name();
  response.set_model_name(request.repository_name());
  return request.repository_name();
}

absl::Status AnswerIndex(const Api& api, const TransportOptions& options, ByteBuffer& in,
                         ByteBuffer& out) {
  oip::RepositoryIndexRequest request;
  oip::RepositoryIndexResponse response;
  ASSIGN_OR_RETURN(const Reservation memory, Parse(in, request, options.max_request_bytes));
  api.RepositoryIndex(request.ready(), response);
  ASSIGN_OR_RETURN(out, Serialize(response));
  return absl::OkStatus();
}

void AddRepository(Api& api, Router& router) {
  // The index reads the store's folders, which a network thread must not wait for.
  router.AddRaw(MethodPath("RepositoryIndex"), Privilege::kInference,
                [&api](RpcCall& call, ByteBuffer& in, ByteBuffer& out) {
                  grpc::ServerUnaryReactor* reactor = call.context.DefaultReactor();
                  api.codec_threads().Run([&api, &options = call.options, &in, &out, reactor] {
                    reactor->Finish(ToGrpc(AnswerIndex(api, options, in, out)));
                  });
                  return reactor;
                });
  router.Add<oip::RepositoryModelLoadRequest, oip::RepositoryModelLoadResponse>(
      MethodPath("RepositoryModelLoad"), Privilege::kAdmin,
      [&api](const Caller& caller, auto& in, auto& out) {
        LoadOverrides overrides;
        for (auto& [key, value] : *in.mutable_parameters()) {
          std::string& content = value.has_bytes_param() ? *value.mutable_bytes_param()
                                                         : *value.mutable_string_param();
          RETURN_IF_ERROR(SetLoadParameter(key, std::move(content), overrides));
        }
        out.set_is_loaded(in.model_name().empty());
        return api.admin().Load(caller, NameOf(in, out), overrides);
      });
  router.Add<oip::RepositoryModelUnloadRequest, oip::RepositoryModelUnloadResponse>(
      MethodPath("RepositoryModelUnload"), Privilege::kAdmin,
      [&api](const Caller& caller, auto& in, auto& out) {
        out.set_is_unloaded(in.model_name().empty());
        const auto dependents = in.parameters().find("unload_dependents");
        return api.admin().Unload(
            caller, NameOf(in, out),
            dependents != in.parameters().end() && dependents->second.bool_param());
      });
}

}  // namespace

void AddInferenceService(Api& api, Router& router) {
  AddDescriptions(api, router);
  AddRepository(api, router);
  router.AddRaw(MethodPath("ModelInfer"), Privilege::kInference,
                [&api](RpcCall& call, ByteBuffer& in, ByteBuffer& out) {
                  return StartInferCall(api, call, in, out);
                });
  router.AddStream(MethodPath("ModelStreamInfer"), Privilege::kInference,
                   [&api](RpcCall& call) { return NewInferStream(api, call); });
}

}  // namespace onnxd
