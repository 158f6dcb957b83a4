// inference.GRPCInferenceService.
#include <atomic>
#include <deque>
#include <optional>
#include <thread>

#include "absl/strings/match.h"
#include "inference.pb.h"
#include "server/api/admin.h"
#include "server/grpc/infer_codec.h"
#include "server/grpc/router.h"

namespace onnxd {
namespace {

namespace oip = inference;
using grpc::ByteBuffer;

std::string MethodPath(std::string_view method) {
  return absl::StrCat("/inference.GRPCInferenceService/", method);
}

RunControl ControlOf(const grpc::CallbackServerContext& context,
                     const std::atomic<bool>& cancelled) {
  RunControl control{.cancelled = &cancelled};
  const auto left = context.deadline() - std::chrono::system_clock::now();
  if (left < std::chrono::years(1)) control.deadline = RunControl::Clock::now() + left;
  return control;
}

// One request, parsed, for as long as the API borrows from it.
struct ParsedRequest {
  absl::StatusOr<InferRequest> Decode(ByteBuffer& bytes, const RunControl& control) {
    ASSIGN_OR_RETURN(memory, Parse(bytes, message));
    InferRequest request = DecodeRequest(message);
    request.control = control;
    return request;
  }

  absl::StatusOr<ByteBuffer> Encode(const absl::StatusOr<InferResponse>& response,
                                    bool in_stream) const {
    RETURN_IF_ERROR(response.status());
    return EncodeResponse(message, *response, in_stream);
  }

  oip::ModelInferRequest message;
  Reservation memory;
};

class InferCall final : public grpc::ServerUnaryReactor {
 public:
  // A call that is answered at once gets gRPC's default reactor, which ends without a trip through
  // the thread pool. Only a call that waits needs this one, to hear of its cancellation.
  static grpc::ServerUnaryReactor* Start(Api& api, RpcCall& call, ByteBuffer& in, ByteBuffer& out) {
    auto self = std::make_unique<InferCall>();
    auto answer = [pending = self.get(), &out](const absl::StatusOr<InferResponse>& response) {
      pending->Answer(response, out);
    };
    auto request = self->parsed_.Decode(in, ControlOf(call.context, self->cancelled_));
    if (request.ok()) {
      api.Infer(*std::move(request), answer);
    } else {
      answer(request.status());
    }
    self->starting_ = false;
    if (!self->answered_at_once_) return self.release();
    grpc::ServerUnaryReactor* reactor = call.context.DefaultReactor();
    reactor->Finish(*self->answered_at_once_);
    return reactor;
  }

 private:
  void Answer(const absl::StatusOr<InferResponse>& response, ByteBuffer& out) {
    absl::StatusOr<ByteBuffer> bytes = parsed_.Encode(response, /*in_stream=*/false);
    if (bytes.ok()) out.Swap(&*bytes);
    if (std::this_thread::get_id() == starter_ && starting_) {
      answered_at_once_ = ToGrpc(bytes.status());
    } else {
      Finish(ToGrpc(bytes.status()));
    }
  }

  void OnCancel() override { cancelled_ = true; }
  void OnDone() override { delete this; }

  ParsedRequest parsed_;
  std::atomic<bool> cancelled_ = false;
  // Only this thread touches the two after it.
  const std::thread::id starter_ = std::this_thread::get_id();
  bool starting_ = true;
  std::optional<grpc::Status> answered_at_once_;
};

// Requests run side by side, and are answered in their order.
class InferStream final : public Stream {
 public:
  InferStream(Api& api, const RpcCall& call)
      : api_(api),
        control_(ControlOf(call.context, cancelled_)),
        max_request_bytes_(call.max_request_bytes),
        ends_on_error_(absl::EqualsIgnoreCase(call.Header("triton_grpc_error"), "true")) {}

  void Begin() override {
    const std::lock_guard lock(mutex_);
    StartSendInitialMetadata();
    Advance();
  }

  void Drain() override {
    const std::lock_guard lock(mutex_);
    if (!ending_) ending_ = absl::UnavailableError("the server is stopping");
    Advance();
  }

 private:
  // Past this many unanswered requests the client has to wait.
  static constexpr size_t kMaxPending = 64;

  struct Pending {
    ParsedRequest parsed;
    std::optional<absl::StatusOr<ByteBuffer>> answer;
  };

  void OnReadDone(bool ok) override {
    const auto pending = std::make_shared<Pending>();
    {
      const std::lock_guard lock(mutex_);
      if (!ok && !ending_) ending_ = absl::OkStatus();
      if (!ok || finished_) {
        Advance();
        return;
      }
      pending_.push_back(pending);
    }
    auto answer = [this, self = shared_from_this(),
                   pending](const absl::StatusOr<InferResponse>& response) {
      absl::StatusOr<ByteBuffer> bytes = pending->parsed.Encode(response, /*in_stream=*/true);
      if (!bytes.ok() && !ends_on_error_) {
        bytes = EncodeStreamError(pending->parsed.message, bytes.status());
      }
      const std::lock_guard lock(mutex_);
      pending->answer = std::move(bytes);
      Advance();
    };
    const absl::Status size = CheckSize(incoming_, max_request_bytes_);
    absl::StatusOr<InferRequest> request = pending->parsed.Decode(incoming_, control_);
    if (request.ok()) {
      request->malformed.Update(size);
      api_.Infer(*std::move(request), answer);
    } else {
      answer(request.status());
    }
    const std::lock_guard lock(mutex_);
    reading_ = false;
    Advance();
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    writing_ = false;
    pending_.pop_front();
    if (!ok) End(absl::CancelledError("the client has gone"));
    Advance();
  }

  void OnCancel() override { cancelled_ = true; }

  // Starts whatever can start. It needs the lock.
  void Advance() {
    if (finished_) return;
    if (!reading_ && !ending_ && pending_.size() < kMaxPending) {
      reading_ = true;
      StartRead(&incoming_);
    }
    if (pending_.empty()) {
      if (ending_) End(*ending_);
    } else if (const auto& answer = pending_.front()->answer; answer && !writing_) {
      if (!answer->ok()) return End(answer->status());
      writing_ = true;
      StartWrite(&**answer);
    }
  }

  void End(const absl::Status& status) {
    cancelled_ = true;
    finished_ = true;
    Finish(ToGrpc(status));
  }

  Api& api_;
  std::atomic<bool> cancelled_ = false;
  const RunControl control_;
  const int64_t max_request_bytes_;
  const bool ends_on_error_;
  ByteBuffer incoming_;

  std::mutex mutex_;
  std::deque<std::shared_ptr<Pending>> pending_;
  bool reading_ = false;
  bool writing_ = false;
  bool finished_ = false;
  // Set once no more is to be read: the status to end with.
  std::optional<absl::Status> ending_;
};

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
  router.Add<oip::ModelReadyRequest, oip::ModelReadyResponse>(
      MethodPath("ModelReady"), Privilege::kInference, [&api](const Caller&, auto& in, auto& out) {
        const absl::StatusOr<bool> ready = api.ModelReady(in.name(), in.version());
        out.set_ready(ready.value_or(false));
        return ready.status();
      });
  router.Add<oip::ServerMetadataRequest, oip::ServerMetadataResponse>(
      MethodPath("ServerMetadata"), Privilege::kInference, [&api](const Caller&, auto&, auto& out) {
        api.ServerMetadata(out);
        return absl::OkStatus();
      });
  router.Add<oip::ModelMetadataRequest, oip::ModelMetadataResponse>(
      MethodPath("ModelMetadata"), Privilege::kInference,
      [&api](const Caller&, auto& in, auto& out) {
        return api.ModelMetadata(in.name(), in.version(), out);
      });
  router.Add<oip::ModelConfigRequest, oip::ModelConfigResponse>(
      MethodPath("ModelConfig"), Privilege::kInference, [&api](const Caller&, auto& in, auto& out) {
        return api.ModelConfig(in.name(), in.version(), *out.mutable_config());
      });
  router.Add<oip::ModelStatisticsRequest, oip::ModelStatisticsResponse>(
      MethodPath("ModelStatistics"), Privilege::kInference,
      [&api](const Caller&, auto& in, auto& out) {
        return api.ModelStatistics(in.name(), in.version(), out);
      });
}

// Gives the model's name. For KServe's clients, which send it in the other field, it also fills the
// response's name.
std::string NameOf(const auto& request, auto& response) {
  if (!request.model_name().empty()) return request.model_name();
  response.set_model_name(request.repository_name());
  return request.repository_name();
}

void AddRepository(Api& api, Router& router) {
  router.Add<oip::RepositoryIndexRequest, oip::RepositoryIndexResponse>(
      MethodPath("RepositoryIndex"), Privilege::kInference,
      [&api](const Caller&, auto& in, auto& out) {
        api.RepositoryIndex(in.ready(), out);
        return absl::OkStatus();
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
        return api.admin().Unload(caller, NameOf(in, out));
      });
}

}  // namespace

void AddInferenceService(Api& api, Router& router) {
  AddDescriptions(api, router);
  AddRepository(api, router);
  router.AddRaw(MethodPath("ModelInfer"), Privilege::kInference,
                [&api](RpcCall& call, ByteBuffer& in, ByteBuffer& out) {
                  return InferCall::Start(api, call, in, out);
                });
  router.AddStream(MethodPath("ModelStreamInfer"), Privilege::kInference,
                   [&api](RpcCall& call) { return std::make_shared<InferStream>(api, call); });
}

}  // namespace onnxd
