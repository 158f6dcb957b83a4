#include "server/grpc/infer_calls.h"

#include <atomic>
#include <optional>
#include <thread>

#include "server/api/worker_pool.h"
#include "server/grpc/parsed_request.h"
#include "server/grpc/reply_watch.h"

namespace onnxd {
namespace {

using grpc::ByteBuffer;
using Transfer = TransferGate::Transfer;

class InferCall final : public grpc::ServerUnaryReactor {
 public:
  InferCall(Api& api, const RpcCall& call, ByteBuffer& out)
      : api_(api), context_(call.context), options_(call.options), out_(out) {
    parsed_.record = call.record;
  }

  // A small reply that is ready at once gets gRPC's default reactor, which ends without a trip
  // through the thread pool. Other calls need this one, to be notified of cancellation and
  // completion.
  static grpc::ServerUnaryReactor* Start(std::unique_ptr<InferCall> self, ByteBuffer& in) {
    if (IsSlowToParse(in)) {
      self->api_.codec_threads().Run([call = self.get(), &in] { call->Submit(in); });
    } else {
      self->Submit(in);
    }
    self->starting_ = false;
    if (!self->answered_at_once_) return self.release();
    grpc::ServerUnaryReactor* reactor = self->context_.DefaultReactor();
    reactor->Finish(*self->answered_at_once_);
    return reactor;
  }

 private:
  void Submit(ByteBuffer& in) {
    if (cancelled_) return Answer(absl::CancelledError("the client has gone"));
    auto request = parsed_.Decode(in, ControlOf(context_, cancelled_), options_);
    if (!request.ok()) return Answer(request.status());
    if (!parsed_.shared.IsSlowToRead()) return Infer(*std::move(request));
    api_.codec_threads().Run(
        [this, request = *std::move(request)]() mutable { Infer(std::move(request)); });
  }

  void Infer(InferRequest&& request) {
    InferWithSharedTensors(api_, parsed_.shared, std::move(request),
                           std::bind_front(&InferCall::Answer, this));
  }

  void Answer(const absl::StatusOr<InferResponse>& response) {
    const grpc::Status status = ToGrpc(SetReply(response));
    parsed_.Free();
    if (std::this_thread::get_id() == starter_ && starting_ && watch_ == nullptr) {
      answered_at_once_ = status;
    } else {
      Finish(status);
    }
  }

  absl::Status SetReply(const absl::StatusOr<InferResponse>& response) {
    ASSIGN_OR_RETURN(ByteBuffer bytes, parsed_.Encode(response, ReplyRole::kUnary));
    if (const auto size = static_cast<int64_t>(bytes.Length()); size > kTrackedReplyBytes) {
      watch_ = std::make_shared<ReplyWatch>(context_);
      ASSIGN_OR_RETURN(transfer_, watch_->Track(api_.transfers(), size));
    }
    out_.Swap(&bytes);
    return absl::OkStatus();
  }

  void OnCancel() override { cancelled_ = true; }

  void OnDone() override {
    if (watch_ != nullptr) watch_->Detach();
    delete this;
  }

  Api& api_;
  grpc::CallbackServerContext& context_;
  const TransportOptions& options_;
  ByteBuffer& out_;
  ParsedRequest parsed_;
  std::atomic<bool> cancelled_ = false;
  // Set for a large reply.
  std::shared_ptr<ReplyWatch> watch_;
  std::unique_ptr<Transfer> transfer_;
  // Only the starting thread touches the next two members.
  const std::thread::id starter_ = std::this_thread::get_id();
  bool starting_ = true;
  std::optional<grpc::Status> answered_at_once_;
};

}  // namespace

grpc::ServerUnaryReactor* StartInferCall(Api& api, RpcCall& call, ByteBuffer& request,
                                         ByteBuffer& response) {
  return InferCall::Start(std::make_unique<InferCall>(api, call, response), request);
}

}  // namespace onnxd
