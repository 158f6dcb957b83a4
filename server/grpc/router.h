// The table of RPCs. Every RPC must be registered with the privilege that it requires.
#pragma once

#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/service_type.h>

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>

#include "absl/synchronization/mutex.h"
#include "engine/base/status.h"
#include "server/api/api.h"
#include "server/api/transport_options.h"
#include "server/grpc/messages.h"
#include "server/grpc/recorded_calls.h"

namespace onnxd {

struct RpcCall {
  grpc::CallbackServerContext& context;
  // `caller.peer` is filled in for admin calls only.
  Caller caller;
  const TransportOptions& options;
  // Null unless the server has an access log or exports spans.
  std::shared_ptr<CallRecord> record;

  std::string_view Header(std::string_view key) const;
  // `caller`, with all that an admin call is authorized by.
  Caller AdminCaller() const;
};

// The value of a metadata key; empty if it is absent.
std::string_view HeaderOf(const grpc::ServerContextBase& context, std::string_view key);

// "127.0.0.1:5000" or "[::1]:5000".
std::string PeerOf(const grpc::ServerContextBase& context);

class Router;

// A call whose requests are a stream. The router holds it until gRPC is done with it.
class Stream : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>,
               public std::enable_shared_from_this<Stream> {
 public:
  virtual void Begin() = 0;
  // Drain and Tick may be called from any thread, even after Finish. Drain asks the stream to end
  // soon, and Tick is called about ten times a second.
  virtual void Drain() {}
  virtual void Tick() {}

 protected:
  // Runs last, while the call's context is still valid.
  virtual void OnEnded() {}

 private:
  friend class Router;
  void OnDone() final;

  Router* router_ = nullptr;
};

class Router final : public grpc::Service {
 public:
  using UnaryHandler = std::function<grpc::ServerUnaryReactor*(RpcCall&, grpc::ByteBuffer& request,
                                                               grpc::ByteBuffer& response)>;
  using StreamHandler = std::function<std::shared_ptr<Stream>(RpcCall&)>;
  using SimpleHandler = std::function<absl::Status(const RpcCall&, grpc::ByteBuffer& request,
                                                   grpc::ByteBuffer& response)>;

  Router(Api& api, TransportOptions options) : api_(api), options_(std::move(options)) {}

  // `path` is "/package.Service/Method".
  void AddRaw(std::string path, Privilege needed, UnaryHandler handler);
  void AddStream(std::string path, Privilege needed, StreamHandler handler);
  // An RPC that is answered when `handler` returns. Admin calls may block, so they run in the
  // background.
  void AddSimple(std::string path, Privilege needed, SimpleHandler handler);

  // Like AddSimple, but calls `handle(caller, request, response)` with parsed messages.
  template <typename Request, typename Response, typename Handle>
  void Add(std::string path, Privilege needed, Handle handle) {
    AddSimple(std::move(path), needed,
              [handle, needed](const RpcCall& call, grpc::ByteBuffer& in, grpc::ByteBuffer& out) {
                Request request;
                Response response;
                const int64_t max_bytes =
                    needed == Privilege::kNone ? kMaxProbeBytes : call.options.max_request_bytes;
                ASSIGN_OR_RETURN(const Reservation memory, Parse(in, request, max_bytes));
                RETURN_IF_ERROR(handle(call.caller, request, response));
                ASSIGN_OR_RETURN(out, Serialize(response));
                return absl::OkStatus();
              });
  }

  RecordedCalls& records() { return records_; }

  std::vector<std::shared_ptr<Stream>> OpenStreams() const;
  // Drains the open streams, and any that open later.
  void Drain();

 private:
  friend class Stream;
  void Register(std::string path, grpc::internal::RpcMethod::RpcType type,
                grpc::internal::MethodHandler* handler);
  absl::Status Admit(RpcCall& call, Privilege needed) const;

  Api& api_;
  const TransportOptions options_;
  RecordedCalls records_;
  // gRPC keeps pointers to these.
  std::deque<std::string> paths_;
  mutable absl::Mutex mutex_;
  std::unordered_map<Stream*, std::shared_ptr<Stream>> streams_ ABSL_GUARDED_BY(mutex_);
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
};

// Each service is defined in its own file, such as inference_service.cc.
void AddInferenceService(Api& api, Router& router);
void AddExtensionService(Api& api, Router& router);
void AddAdminService(Api& api, int http_port, Router& router);
void AddHealthService(Api& api, Router& router);
void AddReflectionService(Router& router);

}  // namespace onnxd
