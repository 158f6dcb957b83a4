#include "server/grpc/infer_calls.h"

#include <spdlog/spdlog.h>

#include <atomic>
#include <deque>
#include <optional>
#include <thread>

#include "absl/strings/match.h"
#include "inference.pb.h"
#include "server/api/transfer_gate.h"
#include "server/api/wire_tensor.h"
#include "server/api/worker_pool.h"
#include "server/grpc/infer_codec.h"

namespace onnxd {
namespace {

using grpc::ByteBuffer;
using Transfer = TransferGate::Transfer;

// A connection can leave thousands of replies unread. Those up to this size take no more memory
// than their calls do, which FlowThrottle bounds.
constexpr int64_t kTrackedReplyBytes = 16 << 10;

RunControl ControlOf(const grpc::CallbackServerContext& context,
                     const std::atomic<bool>& cancelled) {
  RunControl control{.cancelled = &cancelled};
  const auto left = context.deadline() - std::chrono::system_clock::now();
  if (left < std::chrono::years(1)) control.deadline = RunControl::Clock::now() + left;
  return control;
}

// One request, parsed, for as long as the API borrows from it.
struct ParsedRequest {
  absl::StatusOr<InferRequest> Decode(ByteBuffer& bytes, const RunControl& control,
                                      const TransportOptions& options) {
    always_raw = options.raw_grpc_replies;
    const int64_t max_request_bytes = options.max_request_bytes;
    int64_t size = 0;
    ASSIGN_OR_RETURN(memory, Parse(bytes, message, MaxMessageBytes(max_request_bytes), &size));
    // An oversized request is still parsed, since a refusal on a stream must carry the request's
    // id.
    if (size > max_request_bytes) return RequestTooLarge(size, max_request_bytes);
    InferRequest request = DecodeRequest(message);
    ASSIGN_OR_RETURN(characters, ReserveCharacters(request.inputs));
    request.control = control;
    return request;
  }

  absl::StatusOr<ByteBuffer> Encode(const absl::StatusOr<InferResponse>& response,
                                    bool in_stream) const {
    RETURN_IF_ERROR(response.status());
    return EncodeResponse(message, *response, in_stream, always_raw);
  }

  // Frees the inputs, which need not wait for a slow reader of the reply. Clear would keep them.
  void Free() {
    inference::ModelInferRequest().Swap(&message);
    memory = {};
    characters = {};
  }

  inference::ModelInferRequest message;
  Reservation memory;
  Reservation characters;
  bool always_raw = false;
};

// Lets the TransferGate cancel a call whose client does not read its replies.
class ReplyWatch : public std::enable_shared_from_this<ReplyWatch> {
 public:
  explicit ReplyWatch(grpc::CallbackServerContext& context)
      : peer_(PeerOf(context)), context_(&context) {}

  // The library does not say how much of a reply has been sent, so the reply is allowed one second
  // for each 10 MB that the client has to read, up to and including this reply.
  absl::StatusOr<std::unique_ptr<Transfer>> Track(TransferGate& gate, int64_t bytes,
                                                  int64_t bytes_ahead = 0) {
    return gate.Send(peer_, bytes, [self = shared_from_this()] { self->Cancel(); }, bytes_ahead);
  }

  // The context is about to be destroyed.
  void Detach() {
    const absl::MutexLock lock(mutex_);
    context_ = nullptr;
  }

 private:
  void Cancel() {
    const absl::MutexLock lock(mutex_);
    if (context_ == nullptr) return;
    spdlog::warn("gRPC client {} does not read its reply, and memory is short: cancelling its call",
                 peer_);
    std::exchange(context_, nullptr)->TryCancel();
  }

  const std::string peer_;
  absl::Mutex mutex_;
  grpc::CallbackServerContext* context_ ABSL_GUARDED_BY(mutex_);
};

class InferCall final : public grpc::ServerUnaryReactor {
 public:
  InferCall(Api& api, const RpcCall& call, ByteBuffer& out)
      : api_(api), context_(call.context), options_(call.options), out_(out) {}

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
    api_.Infer(*std::move(request), std::bind_front(&InferCall::Answer, this));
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
    ASSIGN_OR_RETURN(ByteBuffer bytes, parsed_.Encode(response, /*in_stream=*/false));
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

class InferStream final : public Stream {
 public:
  InferStream(Api& api, const RpcCall& call)
      : api_(api),
        control_(ControlOf(call.context, cancelled_)),
        options_(call.options),
        ends_on_error_(absl::EqualsIgnoreCase(call.Header("triton_grpc_error"), "true")),
        watch_(std::make_shared<ReplyWatch>(call.context)) {}

  void Begin() override {
    const absl::MutexLock lock(mutex_);
    StartSendInitialMetadata();
    Advance();
  }

  void Drain() override {
    const absl::MutexLock lock(mutex_);
    if (!ending_) ending_ = absl::UnavailableError("the server is stopping");
    Advance();
  }

  void Tick() override {
    const absl::MutexLock lock(mutex_);
    // Replies go out in order, so these wait for an earlier request to be answered.
    for (const auto& each : pending_) {
      if (!writing_ && each->transfer != nullptr) each->transfer->NoteHeldBack();
    }
    if (largest_reply_bytes_ > 0 || pending_.size() < starting_limit_) return;
    starting_limit_ = std::min(starting_limit_ + 1, kMaxPending);
    Advance();
  }

 private:
  // Past this many unanswered requests the client has to wait.
  static constexpr size_t kMaxPending = 64;

  struct Pending {
    ParsedRequest parsed;
    // The memory of the request and, once it is answered, of the reply instead.
    int64_t bytes = 0;
    std::optional<absl::StatusOr<ByteBuffer>> answer;
    std::unique_ptr<Transfer> transfer;
  };

  void OnReadDone(bool ok) override {
    const auto pending = std::make_shared<Pending>();
    {
      const absl::MutexLock lock(mutex_);
      if (!ok && !ending_) ending_ = absl::OkStatus();
      if (!ok || finished_) return Advance();
      pending->bytes = static_cast<int64_t>(incoming_.Length());
      pending_.push_back(pending);
    }
    if (!IsSlowToParse(incoming_)) return Submit(pending);
    api_.codec_threads().Run([this, self = shared_from_this(), pending] { Submit(pending); });
  }

  void Submit(const std::shared_ptr<Pending>& pending) {
    auto answer = [this, self = shared_from_this(),
                   pending](const absl::StatusOr<InferResponse>& response) {
      Answer(*pending, response);
    };
    auto request = pending->parsed.Decode(incoming_, control_, options_);
    if (request.ok()) {
      api_.Infer(*std::move(request), std::move(answer));
    } else {
      answer(request.status());
    }
    const absl::MutexLock lock(mutex_);
    reading_ = false;
    Advance();
  }

  void Answer(Pending& pending, const absl::StatusOr<InferResponse>& response) {
    absl::StatusOr<ByteBuffer> bytes = pending.parsed.Encode(response, /*in_stream=*/true);
    const int64_t size = bytes.ok() ? static_cast<int64_t>(bytes->Length()) : 0;
    std::unique_ptr<Transfer> transfer;
    if (size > kTrackedReplyBytes) {
      auto tracked = watch_->Track(api_.transfers(), size, PendingBytesLimit());
      if (!tracked.ok()) bytes = tracked.status();
      transfer = std::move(tracked).value_or(nullptr);
    }
    if (!bytes.ok() && !ends_on_error_)
      bytes = EncodeStreamError(pending.parsed.message, bytes.status());
    pending.parsed.Free();
    const absl::MutexLock lock(mutex_);
    largest_reply_bytes_ = std::max(size, largest_reply_bytes_ - largest_reply_bytes_ / 8);
    pending.bytes = bytes.ok() ? static_cast<int64_t>(bytes->Length()) : 0;
    pending.answer = std::move(bytes);
    if (!finished_) pending.transfer = std::move(transfer);
    Advance();
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    writing_ = false;
    pending_.front()->transfer.reset();
    pending_.pop_front();
    if (!ok && !finished_) End(absl::CancelledError("the client has gone"));
    Advance();
  }

  void OnCancel() override { cancelled_ = true; }
  void OnEnded() override { watch_->Detach(); }

  static int64_t PendingBytesLimit() { return MemoryBudget() / 8; }

  // Back pressure: the next request is read only if the stream's requests and replies stay under
  // the memory limit, counting the replies still to be computed and the next request's reply.
  bool MayReadMore() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (pending_.size() >= (largest_reply_bytes_ == 0 ? starting_limit_ : kMaxPending))
      return false;
    int64_t bytes = largest_reply_bytes_;
    for (const auto& each : pending_)
      bytes += each->bytes + (each->answer ? 0 : largest_reply_bytes_);
    return pending_.empty() || bytes <= PendingBytesLimit();
  }

  // Starts whatever can start.
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (finished_) return;
    if (!reading_ && !ending_ && MayReadMore()) {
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

  void End(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    cancelled_ = true;
    finished_ = true;
    for (const auto& each : pending_) each->transfer.reset();
    Finish(ToGrpc(status));
  }

  Api& api_;
  std::atomic<bool> cancelled_ = false;
  const RunControl control_;
  const TransportOptions& options_;
  const bool ends_on_error_;
  const std::shared_ptr<ReplyWatch> watch_;
  ByteBuffer incoming_;

  absl::Mutex mutex_;
  std::deque<std::shared_ptr<Pending>> pending_ ABSL_GUARDED_BY(mutex_);
  // The size of the largest recent reply. It is 0 until a request has succeeded, and until then
  // only starting_limit_ requests run at once. That limit rises with each Tick, for a model that is
  // slow to answer.
  int64_t largest_reply_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t starting_limit_ ABSL_GUARDED_BY(mutex_) = 2;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  // The status to finish the stream with. Once it is set, no more requests are read.
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

grpc::ServerUnaryReactor* StartInferCall(Api& api, RpcCall& call, ByteBuffer& request,
                                         ByteBuffer& response) {
  return InferCall::Start(std::make_unique<InferCall>(api, call, response), request);
}

std::shared_ptr<Stream> NewInferStream(Api& api, const RpcCall& call) {
  return std::make_shared<InferStream>(api, call);
}

}  // namespace onnxd
