#include "server/grpc/router.h"

#include <grpcpp/impl/server_callback_handlers.h>

#include <utility>

#include "absl/strings/str_replace.h"

namespace onnxd {
namespace {

using grpc::ByteBuffer;

class RefusedStream final : public Stream {
 public:
  explicit RefusedStream(absl::Status status) : status_(std::move(status)) {}
  void Begin() override { Finish(ToGrpc(status_)); }

 private:
  absl::Status status_;
};

grpc::ServerUnaryReactor* Finished(grpc::CallbackServerContext& context,
                                   const absl::Status& status) {
  grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
  reactor->Finish(ToGrpc(status));
  return reactor;
}

}  // namespace

std::string PeerOf(const grpc::ServerContextBase& context) {
  // "ipv4:127.0.0.1:5000" or "ipv6:%5B::1%5D:5000".
  const std::string uri = context.peer();
  return absl::StrReplaceAll(uri.substr(uri.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
}

std::string_view HeaderOf(const grpc::ServerContextBase& context, std::string_view key) {
  const auto& metadata = context.client_metadata();
  const auto found = metadata.find({key.data(), key.size()});
  if (found == metadata.end()) return {};
  return {found->second.data(), found->second.size()};
}

std::string_view RpcCall::Header(std::string_view key) const { return HeaderOf(context, key); }

Caller RpcCall::AdminCaller() const {
  // Only a browser sets the origin, through TLS or a gRPC-Web proxy.
  return {.peer = PeerOf(context),
          .authorization = caller.authorization,
          .origin = std::string(Header("origin"))};
}

void Stream::OnDone() {
  const std::shared_ptr<Stream> self = shared_from_this();
  OnEnded();
  const absl::MutexLock lock(router_->mutex_);
  router_->streams_.erase(this);
}

absl::Status Router::Admit(RpcCall& call, Privilege needed) const {
  call.caller.authorization = call.Header("authorization");
  if (needed == Privilege::kAdmin) call.caller = call.AdminCaller();
  return api_.Authorize(call.caller, needed);
}

void Router::Register(std::string path, grpc::internal::RpcMethod::RpcType type,
                      grpc::internal::MethodHandler* handler) {
  // These are the calls that generated code makes for a raw callback method.
  paths_.push_back(std::move(path));
  AddMethod(new grpc::internal::RpcServiceMethod(paths_.back().c_str(), type, nullptr));
  MarkMethodRawCallback(static_cast<int>(paths_.size()) - 1, handler);
}

void Router::AddRaw(std::string path, Privilege needed, UnaryHandler handler) {
  auto start = [this, needed, handler = std::move(handler)](grpc::CallbackServerContext* context,
                                                            const ByteBuffer* in, ByteBuffer* out) {
    RpcCall call{*context, {}, options_, records_.Find(*context)};
    const absl::Status status = Admit(call, needed);
    if (!status.ok()) return Finished(*context, status);
    // The buffer is this call's own, and emptying it frees a large request early.
    return handler(call, *const_cast<ByteBuffer*>(in), *out);
  };
  Register(std::move(path), grpc::internal::RpcMethod::NORMAL_RPC,
           new grpc::internal::CallbackUnaryHandler<ByteBuffer, ByteBuffer>(std::move(start)));
}

void Router::AddSimple(std::string path, Privilege needed, SimpleHandler handler) {
  AddRaw(
      std::move(path), needed,
      [this, needed, handler = std::move(handler)](RpcCall& call, ByteBuffer& in, ByteBuffer& out) {
        if (needed != Privilege::kAdmin) {
          return Finished(call.context, handler(call, in, out));
        }
        grpc::ServerUnaryReactor* reactor = call.context.DefaultReactor();
        const absl::Status started = api_.InBackground(
            [&, reactor, call] { reactor->Finish(ToGrpc(handler(call, in, out))); });
        if (!started.ok()) reactor->Finish(ToGrpc(started));
        return reactor;
      });
}

void Router::AddStream(std::string path, Privilege needed, StreamHandler handler) {
  auto start = [this, needed, handler = std::move(handler)](grpc::CallbackServerContext* context) {
    RpcCall call{*context, {}, options_, records_.Find(*context)};
    const absl::Status status = Admit(call, needed);
    const std::shared_ptr<Stream> stream =
        status.ok() ? handler(call) : std::make_shared<RefusedStream>(status);
    stream->router_ = this;
    stream->Begin();
    const absl::MutexLock lock(mutex_);
    streams_[stream.get()] = stream;
    if (draining_) stream->Drain();
    return stream.get();
  };
  // A stream of requests with one response is the same on the wire.
  Register(std::move(path), grpc::internal::RpcMethod::BIDI_STREAMING,
           new grpc::internal::CallbackBidiHandler<ByteBuffer, ByteBuffer>(std::move(start)));
}

std::vector<std::shared_ptr<Stream>> Router::OpenStreams() const {
  std::vector<std::shared_ptr<Stream>> open;
  const absl::MutexLock lock(mutex_);
  for (const auto& [key, stream] : streams_) open.push_back(stream);
  return open;
}

void Router::Drain() {
  {
    const absl::MutexLock lock(mutex_);
    draining_ = true;
  }
  for (const auto& stream : OpenStreams()) stream->Drain();
}

}  // namespace onnxd
