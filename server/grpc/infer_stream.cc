// ModelStreamInfer. Whole replies go out in the order of their requests. The pieces of streamed
// replies go out as they come, between those.
#include <atomic>
#include <deque>
#include <optional>

#include "absl/strings/match.h"
#include "server/api/worker_pool.h"
#include "server/grpc/infer_calls.h"
#include "server/grpc/parsed_request.h"
#include "server/grpc/reply_watch.h"

namespace onnxd {
namespace {

using grpc::ByteBuffer;
using Clock = RunControl::Clock;
using Transfer = TransferGate::Transfer;

class InferStream final : public Stream {
 public:
  InferStream(Api& api, const RpcCall& call)
      : api_(api),
        control_(ControlOf(call.context, cancelled_)),
        options_(call.options),
        ends_on_error_(absl::EqualsIgnoreCase(call.Header("triton_grpc_error"), "true")),
        watch_(std::make_shared<ReplyWatch>(call.context)),
        record_(call.record) {}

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
    if (PiecesAreStuck()) watch_->Cancel("--idle-timeout-seconds have passed");
    const absl::MutexLock lock(mutex_);
    // Replies go out in order, so these wait for an earlier request to be answered.
    for (const auto& each : pending_) {
      if (writing_ == Writing::kNothing && each->transfer != nullptr)
        each->transfer->NoteHeldBack();
    }
    if (largest_reply_bytes_ > 0 || pending_.size() < starting_limit_) return;
    starting_limit_ = std::min(starting_limit_ + 1, kMaxPending);
    Advance();
  }

 private:
  // Past this many unanswered requests the client has to wait.
  static constexpr size_t kMaxPending = 64;

  enum class Writing : uint8_t { kNothing, kAnswer, kPiece };

  // A request that has not been answered. The API's callback keeps `call` alive.
  struct Pending final : PieceSink {
    explicit Pending(InferStream& owner) : call(owner) {}

    void Begin() override { call.BeginPieces(*this); }
    void Send(const InferResponse& piece) override {
      call.SendPiece(*this, piece, ReplyRole::kPiece);
    }
    bool Congested() const override { return call.congested_; }

    void CountSent(const absl::StatusOr<ByteBuffer>& message) const {
      if (parsed.record == nullptr || !message.ok()) return;
      parsed.record->AddBytes(0, static_cast<int64_t>(message->Length()));
    }
    void EndRecord(const absl::Status& status) const {
      if (parsed.record == nullptr) return;
      parsed.record->End(absl::StatusCodeToString(status.code()), status.message());
    }

    InferStream& call;
    ParsedRequest parsed;
    // The memory of the request and, once it is answered, of the reply instead.
    int64_t bytes = 0;
    std::optional<absl::StatusOr<ByteBuffer>> answer;
    std::unique_ptr<Transfer> transfer;
    // If set, the request has left pending_, and its reply goes through pieces_.
    bool in_pieces = false;
    // Why a piece could not be encoded. It ends the reply, in place of the pieces after it.
    absl::Status lost_piece;
  };

  struct Piece {
    // An error ends the call.
    absl::StatusOr<ByteBuffer> message;
    int64_t bytes = 0;
    // Empty if the budget had no space for it.
    Reservation memory;
  };

  void OnReadDone(bool ok) override {
    const auto pending = std::make_shared<Pending>(*this);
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
    if (record_ != nullptr) {
      pending->parsed.record = record_->ForMessage();
      pending->parsed.record->AddBytes(static_cast<int64_t>(incoming_.Length()), 0);
    }
    auto request = pending->parsed.Decode(incoming_, control_, options_);
    if (!pending->parsed.shared.IsSlowToRead()) return Infer(pending, std::move(request));
    api_.codec_threads().Run(
        [this, self = shared_from_this(), pending, request = std::move(request)]() mutable {
          Infer(pending, std::move(request));
        });
  }

  // The next request is read only after this, so requests reach their models in order.
  void Infer(const std::shared_ptr<Pending>& pending, absl::StatusOr<InferRequest>&& request) {
    auto answer = [this, self = shared_from_this(),
                   pending](const absl::StatusOr<InferResponse>& response) {
      pending->in_pieces ? EndPieces(*pending, response) : Answer(*pending, response);
    };
    if (request.ok()) {
      InferWithSharedTensors(api_, pending->parsed.shared, *std::move(request), std::move(answer),
                             pending);
    } else {
      answer(request.status());
    }
    const absl::MutexLock lock(mutex_);
    reading_ = false;
    Advance();
  }

  void Answer(Pending& pending, const absl::StatusOr<InferResponse>& response) {
    absl::StatusOr<ByteBuffer> bytes = pending.parsed.Encode(response, ReplyRole::kFinal);
    const int64_t size = bytes.ok() ? static_cast<int64_t>(bytes->Length()) : 0;
    std::unique_ptr<Transfer> transfer;
    if (size > kTrackedReplyBytes) {
      auto tracked = watch_->Track(api_.transfers(), size, PendingBytesLimit());
      if (!tracked.ok()) bytes = tracked.status();
      transfer = std::move(tracked).value_or(nullptr);
    }
    pending.CountSent(bytes);
    pending.EndRecord(bytes.status());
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

  void BeginPieces(Pending& pending) {
    pending.in_pieces = true;
    const absl::MutexLock lock(mutex_);
    std::erase_if(pending_, [&](const auto& each) { return each.get() == &pending; });
    ++streaming_;
    streaming_bytes_ += pending.bytes;
    Advance();
  }

  void SendPiece(Pending& pending, const InferResponse& piece, ReplyRole role) {
    if (!pending.lost_piece.ok()) return;
    absl::StatusOr<ByteBuffer> message = pending.parsed.Encode(piece, role);
    pending.lost_piece = message.status();
    pending.CountSent(message);
    if (message.ok()) QueuePiece(std::move(message));
  }

  void EndPieces(Pending& pending, const absl::StatusOr<InferResponse>& last) {
    if (last.ok() && WantsEmptyFinalResponse(pending.parsed.message)) {
      SendPiece(pending, *last, ReplyRole::kPiece);
      SendPiece(pending, {.model = last->model}, ReplyRole::kFinal);
    } else if (last.ok()) {
      SendPiece(pending, *last, ReplyRole::kFinal);
    }
    const absl::Status error = last.ok() ? pending.lost_piece : last.status();
    pending.EndRecord(error);
    if (!error.ok()) {
      QueuePiece(ends_on_error_ ? error : EncodeStreamError(pending.parsed.message, error));
    }
    pending.parsed.Free();
    const absl::MutexLock lock(mutex_);
    --streaming_;
    streaming_bytes_ -= pending.bytes;
    Advance();
  }

  void QueuePiece(absl::StatusOr<ByteBuffer> message) {
    // About what the library allocates around a message.
    constexpr int64_t kMessageBytes = 512;
    const int64_t bytes = kMessageBytes + (message.ok() ? message->Length() : 0);
    Reservation memory = Reservation::Make(bytes).value_or(Reservation());
    const absl::MutexLock lock(mutex_);
    if (finished_) return;
    if (pieces_.empty()) last_write_ = Clock::now();
    CountPiece(pieces_.emplace_back(std::move(message), bytes, std::move(memory)), +1);
    Advance();
  }

  // `sign` is +1 for a piece that joins pieces_, and -1 for one that leaves.
  void CountPiece(const Piece& piece, int sign) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    piece_bytes_ += sign * piece.bytes;
    if (piece.memory.bytes() == 0) uncounted_pieces_ += sign;
    congested_ = !finished_ && (piece_bytes_ > PieceSink::kMaxUnsentBytes || uncounted_pieces_ > 0);
    if (!congested_) {
      backlog_.reset();
    } else if (backlog_ == nullptr) {
      // Paused requests keep their memory, so the gate may end the call as for an unread reply.
      backlog_ = watch_->Track(api_.transfers(), piece_bytes_).value_or(nullptr);
    }
  }

  bool PiecesAreStuck() {
    const absl::MutexLock lock(mutex_);
    return !pieces_.empty() && options_.idle_timeout.count() > 0 &&
           Clock::now() - last_write_ >= options_.idle_timeout;
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    wrote_piece_ = std::exchange(writing_, Writing::kNothing) == Writing::kPiece;
    if (!pieces_.empty()) last_write_ = Clock::now();
    if (wrote_piece_) {
      CountPiece(pieces_.front(), -1);
      pieces_.pop_front();
    } else {
      pending_.front()->transfer.reset();
      pending_.pop_front();
    }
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
    if (streaming_ >= kMaxPending || congested_) return false;
    int64_t bytes = largest_reply_bytes_ + streaming_bytes_;
    for (const auto& each : pending_)
      bytes += each->bytes + (each->answer ? 0 : largest_reply_bytes_);
    return (pending_.empty() && streaming_ == 0) || bytes <= PendingBytesLimit();
  }

  // Starts whatever can start.
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (finished_) return;
    if (!reading_ && !ending_ && MayReadMore()) {
      reading_ = true;
      StartRead(&incoming_);
    }
    if (writing_ != Writing::kNothing) return;
    // If both wait, answers and pieces take turns.
    const bool has_answer = !pending_.empty() && pending_.front()->answer;
    if (has_answer && (pieces_.empty() || wrote_piece_)) {
      Write(*pending_.front()->answer, Writing::kAnswer);
    } else if (!pieces_.empty()) {
      Write(pieces_.front().message, Writing::kPiece);
    } else if (ending_ && pending_.empty() && streaming_ == 0) {
      End(*ending_);
    }
  }

  void Write(const absl::StatusOr<ByteBuffer>& message, Writing kind)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!message.ok()) return End(message.status());
    writing_ = kind;
    StartWrite(&*message);
  }

  void End(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    cancelled_ = true;
    finished_ = true;
    for (const auto& each : pending_) each->transfer.reset();
    backlog_.reset();
    Finish(ToGrpc(status));
  }

  Api& api_;
  std::atomic<bool> cancelled_ = false;
  // Written under mutex_. The requests of a call share its flow control, so they pause together.
  std::atomic<bool> congested_ = false;
  const RunControl control_;
  const TransportOptions& options_;
  const bool ends_on_error_;
  const std::shared_ptr<ReplyWatch> watch_;
  // If set, each request has a record of its own as well.
  const std::shared_ptr<CallRecord> record_;
  ByteBuffer incoming_;

  absl::Mutex mutex_;
  std::deque<std::shared_ptr<Pending>> pending_ ABSL_GUARDED_BY(mutex_);
  // The size of the largest recent reply. It is 0 until a request has succeeded, and until then
  // only starting_limit_ requests run at once. That limit rises with each Tick, for a model that is
  // slow to answer.
  int64_t largest_reply_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t starting_limit_ ABSL_GUARDED_BY(mutex_) = 2;

  // The running requests whose replies come in pieces, and their memory.
  size_t streaming_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t streaming_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // Their unsent pieces, of which the first may be in a write.
  std::deque<Piece> pieces_ ABSL_GUARDED_BY(mutex_);
  int64_t piece_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int uncounted_pieces_ ABSL_GUARDED_BY(mutex_) = 0;
  std::unique_ptr<Transfer> backlog_ ABSL_GUARDED_BY(mutex_);
  // Valid while there are pieces.
  Clock::time_point last_write_ ABSL_GUARDED_BY(mutex_);

  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  Writing writing_ ABSL_GUARDED_BY(mutex_) = Writing::kNothing;
  bool wrote_piece_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  // The status to finish the stream with. Once it is set, no more requests are read.
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Stream> NewInferStream(Api& api, const RpcCall& call) {
  return std::make_shared<InferStream>(api, call);
}

}  // namespace onnxd
