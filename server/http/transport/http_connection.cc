#include "server/http/transport/http_connection.h"

#include <spdlog/spdlog.h>

#include <array>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/memory.h"
#include "server/http/transport/body_stream.h"
#include "server/http/transport/request_parser.h"

namespace onnxd {
namespace {

using namespace std::chrono_literals;
using net::Clock;

constexpr size_t kIdleBuffer = 4 << 10;
constexpr size_t kBusyBuffer = 128 << 10;
// The smaller buffer that is used when the memory budget is full.
constexpr size_t kLeastBusyBuffer = RequestParser::kMaxHeadBytes + kIdleBuffer;
// Moving less than this does not count as progress, so a client cannot keep a connection open by
// trickling bytes.
constexpr size_t kProgressBytes = 1 << 10;
// A request counts as idle, and may be closed for a new connection, this long after its last
// progress.
constexpr auto kIdleInRequestTime = 2s;
// How long the rest of a refused body is read and dropped, so that its sender sees the answer.
constexpr auto kLingerTime = 10s;
// At shutdown, how long an idle connection gets for a request that is already on its way.
constexpr auto kDrainTime = 200ms;
// How often to look for a hang-up behind unread bytes, such as a pipelined request or TLS's
// goodbye.
constexpr auto kHangUpPollTime = 20ms;

class HttpConnection final : public net::Connection,
                             public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(std::unique_ptr<net::Socket> socket, HttpContext& context)
      : Connection(std::move(socket)), context_(context) {}

  void Start() override { NextRequest(); }

  void Drain() override {
    if (parser_ != nullptr) return;
    timer_due_ = Clock::time_point::max();
    CloseAfter(kDrainTime);
  }

  void Close() override {
    if (IsServing()) parser_->exchange()->Cancel();
    if (stream_ != nullptr) stream_->Close();
    socket().Close();
    transfer_.reset();
    self_while_queued_.reset();
  }

 private:
  using Step = void (HttpConnection::*)();

  enum class State : uint8_t {
    kReading,
    kParsingElsewhere,  // Only a thread of body_threads may touch parser_ and unread_.
    kAwaitingTurn,
    kAwaitingAnswer,
    kAwaitingPiece,  // All that a streamed response has so far has been sent.
    kSendingPiece,
    kAnswering,
  };

  // Whether the server is still working on the response.
  bool IsServing() const {
    return state_ == State::kAwaitingAnswer || state_ == State::kAwaitingPiece ||
           state_ == State::kSendingPiece;
  }

  // Zero is never. Moving the deadline later is cheap, since the timer only checks it when it
  // fires.
  void CloseAfter(Clock::duration time) {
    progress_ = 0;
    deadline_ = time == 0s ? Clock::time_point::max() : Clock::now() + time;
    if (deadline_ < timer_due_) SetTimer();
  }

  void SetTimer() {
    timer_due_ = deadline_;
    if (timer_due_ == Clock::time_point::max()) return;
    socket().SetTimer(timer_due_, [self = shared_from_this()] {
      Clock::now() >= self->deadline_ ? self->Close() : self->SetTimer();
    });
  }

  // Waits for the client, which must make progress or time out.
  void AwaitClient(State state) {
    state_ = state;
    CloseAfter(context_.options.idle_timeout);
    set_idle_since(Clock::now() + kIdleInRequestTime);
  }

  // Waits for the server, so no time limit applies.
  void AwaitServer(State state) {
    state_ = state;
    CloseAfter(0s);
    set_idle_since(kBusy);
  }

  void NoteProgress(size_t bytes) {
    progress_ += bytes;
    if (progress_ >= kProgressBytes) AwaitClient(state_);
  }

  void NextRequest() {
    parser_.reset();
    state_ = State::kReading;
    CloseAfter(context_.stopping ? kDrainTime : context_.options.idle_timeout);
    set_idle_since(Clock::now());
    if (!unread_.empty()) return Parse();
    if (buffer_.size() != kIdleBuffer) buffer_ = std::vector<char>(kIdleBuffer);
    buffer_memory_ = {};
    Read();
  }

  void GrowBuffer() {
    if (buffer_.size() > kIdleBuffer) return;
    buffer_memory_ = Reservation::Make(kBusyBuffer).value_or(Reservation());
    buffer_.resize(buffer_memory_.bytes() > 0 ? kBusyBuffer : kLeastBusyBuffer);
  }

  void Read() {
    const size_t kept = unread_.size();
    if (kept > 0) std::memmove(buffer_.data(), unread_.data(), kept);
    if (std::exchange(buffer_was_full_, false) || kept == buffer_.size()) GrowBuffer();
    socket().Read(std::span(buffer_).subspan(kept), [self = shared_from_this(), kept](size_t size) {
      if (size == 0) return self->Close();
      // A stalled request was refused in the meantime.
      if (self->state_ != State::kReading) return self->DropInput();
      self->buffer_was_full_ = kept + size == self->buffer_.size();
      self->unread_ = {self->buffer_.data(), kept + size};
      if (self->parser_ != nullptr && self->parser_->head_is_whole()) self->NoteProgress(size);
      self->Parse();
    });
  }

  void Parse() {
    if (parser_ == nullptr) {
      parser_ = std::make_unique<RequestParser>(
          context_.handler, HttpRequest{.peer = socket().peer(), .tls = socket().has_tls()});
      CloseAfter(context_.options.idle_timeout);
    }
    const Exchange* exchange = parser_->exchange();
    // Until the headers are parsed, it is unknown whether handling the body may block.
    const bool may_block = parser_->head_is_whole()
                               ? exchange != nullptr && exchange->AppendMayBlock()
                               : unread_.size() > kIdleBuffer;
    const bool had_head = parser_->head_is_whole();
    if (!may_block) return Proceed(parser_->Feed(unread_), had_head);
    state_ = State::kParsingElsewhere;
    context_.body_threads.Run([self = shared_from_this(), had_head] {
      self->socket().Post([self, had_head, next = self->parser_->Feed(self->unread_)] {
        self->state_ = State::kReading;
        if (self->socket().is_open()) self->Proceed(next, had_head);
      });
    });
  }

  void Proceed(RequestParser::Next next, bool had_head) {
    switch (next) {
      case RequestParser::Next::kRead:
        if (!had_head && parser_->head_is_whole()) AwaitClient(State::kReading);
        return ReadInTurn();
      case RequestParser::Next::kContinue:
        AwaitClient(State::kReading);
        head_ = "HTTP/1.1 100 Continue\r\n\r\n";
        return Write(&HttpConnection::Read);
      case RequestParser::Next::kAnswer:
        return Answer(std::move(parser_->answer()));
      case RequestParser::Next::kFinish:
        return Finish();
    }
  }

  // The rest of a large body stays in the socket until the TransferGate admits the request.
  void ReadInTurn() {
    const Exchange* exchange = parser_->exchange();
    const int64_t working_bytes =
        exchange == nullptr ? 0 : exchange->WorkingBytes(/*complete=*/false);
    if (working_bytes == 0) return Read();
    if (transfer_ != nullptr) {
      const int64_t buffered = exchange->BufferedBytes();
      transfer_->NoteProgress(buffered - std::exchange(reported_bytes_, buffered));
      return Read();
    }
    reported_bytes_ = 0;
    auto transfer = context_.gate.Receive(socket().peer(), working_bytes, GateCallback());
    if (!transfer.ok()) return Answer(ErrorResponse(transfer.status()));
    transfer_ = *std::move(transfer);
    if (transfer_->has_turn()) return Read();
    AwaitServer(State::kAwaitingTurn);
    self_while_queued_ = shared_from_this();
  }

  TransferGate::Notify GateCallback() {
    return [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->socket().Post([self] { self->OnGateChange(); });
    };
  }

  void OnGateChange() {
    if (transfer_ == nullptr || !transfer_->has_turn()) return;
    if (state_ == State::kAwaitingTurn) {
      self_while_queued_.reset();
      AwaitClient(State::kReading);
      return Read();
    }
    if (!transfer_->stalled() || state_ == State::kAwaitingAnswer) return;
    // It is the server that is slow. The request queues again if more of it is to be read.
    if (state_ == State::kParsingElsewhere) return transfer_.reset();
    spdlog::warn("HTTP client {} has stalled, and memory is short: closing its connection",
                 socket().peer());
    if (state_ != State::kReading) return Close();
    HttpResponse refusal = ErrorResponse(TransferGate::StalledError(), 408);
    SetAnswer(refusal);
    parser_.reset();
    // The read in progress goes on to drop the rest of the body.
    Write(&HttpConnection::Linger);
  }

  void Finish() {
    AwaitServer(State::kAwaitingAnswer);
    if (transfer_ != nullptr) {
      transfer_->LowerEstimate(parser_->exchange()->WorkingBytes(/*complete=*/true));
      transfer_->NoteReceived();
    }
    parser_->exchange()->Finish([self = shared_from_this()](HttpResponse response) {
      self->socket().Dispatch(
          [self, response = std::move(response)]() mutable { self->Answer(std::move(response)); });
    });
    WatchForHangUp(0s);
  }

  void WatchForHangUp(Clock::duration delay) {
    if (!IsServing() || !socket().is_open() || std::exchange(watching_, true)) return;
    socket().WatchForHangUp(delay, [self = shared_from_this()](bool hung_up) {
      self->watching_ = false;
      hung_up && self->IsServing() ? self->Close() : self->WatchForHangUp(kHangUpPollTime);
    });
  }

  void Answer(HttpResponse response) {
    if (response.stream != nullptr && !parser_->takes_chunks()) response.close = true;
    SetAnswer(response);
    after_answer_ = response.close ? &HttpConnection::HangUp : &HttpConnection::NextRequest;
    if (response.stream == nullptr) return Write(after_answer_);
    stream_ = std::move(response.stream);
    stream_->Watch(
        [self = shared_from_this()] { self->socket().Post([self] { self->OnStreamWritten(); }); });
    state_ = State::kSendingPiece;
    Write(&HttpConnection::SendPiece);
  }

  void OnStreamWritten() {
    if (!socket().is_open()) return;
    if (state_ == State::kAwaitingPiece) return SendPiece();
    if (state_ != State::kSendingPiece || transfer_ != nullptr || !stream_->Congested()) return;
    // A paused request keeps its memory, so the gate may end it as it does a large, unread reply.
    transfer_ = context_.gate.Send(socket().peer(), stream_->unsent_bytes(), GateCallback())
                    .value_or(nullptr);
  }

  // Sends all that the stream has, as one chunk.
  void SendPiece() {
    if (!socket().is_open()) return;
    BodyStream::Batch batch = stream_->Take();
    if (!stream_->Congested()) transfer_.reset();
    if (batch.bytes.empty() && !batch.last) return AwaitServer(State::kAwaitingPiece);
    head_.clear();
    body_ = std::move(batch.bytes);
    if (parser_->takes_chunks() && !body_.empty()) {
      absl::StrAppend(&head_, absl::Hex(body_.size()), "\r\n");
      body_ += "\r\n";
    }
    if (parser_->takes_chunks() && batch.last) body_ += "0\r\n\r\n";
    AwaitClient(batch.last ? State::kAnswering : State::kSendingPiece);
    Write(batch.last ? &HttpConnection::EndStream : &HttpConnection::SendPiece);
  }

  void EndStream() {
    std::exchange(stream_, nullptr)->Close();
    (this->*after_answer_)();
  }

  // Moves the answer to head_ and body_, and decides response.close.
  void SetAnswer(HttpResponse& response) {
    AwaitClient(State::kAnswering);
    transfer_.reset();
    if (const absl::Status status = Track(response); !status.ok()) response = ErrorResponse(status);
    const auto max_age = context_.options.max_connection_age;
    response.close = response.close || !parser_->can_keep_alive() || context_.stopping ||
                     (max_age > 0s && Clock::now() - opened_ >= max_age);
    head_ = parser_->ResponseHead(response);
    body_ = std::move(response.body);
    body_memory_ = std::move(response.memory);
  }

  // Tracks the response, since it holds memory for as long as a slow client leaves it unread.
  absl::Status Track(HttpResponse& response) {
    const int64_t size = std::ssize(response.body);
    if (size <= TransferGate::kLargeBytes) return absl::OkStatus();
    const bool is_counted = response.memory.bytes() > 0;
    auto transfer = context_.gate.Send(socket().peer(), size, GateCallback());
    // Metrics and the results of admin calls are sent even when memory is short.
    if (!is_counted) response.memory = Reservation::Make(size).value_or(Reservation());
    if (!transfer.ok()) return is_counted ? transfer.status() : absl::OkStatus();
    transfer_ = *std::move(transfer);
    return absl::OkStatus();
  }

  // Sends head_ and body_ from `sent` on.
  void Write(Step then, size_t sent = 0) {
    if (sent == head_.size() + body_.size()) {
      std::string().swap(body_);
      body_memory_ = {};
      if (state_ == State::kAnswering) transfer_.reset();
      return (this->*then)();
    }
    const size_t head_sent = std::min(sent, head_.size());
    const std::array rest = {std::string_view(head_).substr(head_sent),
                             std::string_view(body_).substr(sent - head_sent)};
    socket().Write(rest, [self = shared_from_this(), then, sent](size_t size) {
      if (size == 0) return self->Close();
      // Free the request's body now, without waiting for a slow client to read the response.
      if (self->state_ == State::kAnswering && self->parser_ != nullptr)
        self->parser_->FreeExchange();
      if (self->transfer_ != nullptr) self->transfer_->NoteProgress(static_cast<int64_t>(size));
      self->NoteProgress(size);
      self->Write(then, sent + size);
    });
  }

  // Closing with bytes unread would reset the connection, and the client would lose the answer.
  void HangUp() {
    if (parser_->is_whole() && unread_.empty()) return Close();
    parser_.reset();
    Linger();
    GrowBuffer();
    DropInput();
  }

  void Linger() {
    socket().ShutDownSending();
    CloseAfter(context_.stopping ? Clock::duration(kDrainTime) : kLingerTime);
  }

  void DropInput() {
    socket().Read(buffer_, [self = shared_from_this()](size_t size) {
      size == 0 ? self->Close() : self->DropInput();
    });
  }

  HttpContext& context_;
  const Clock::time_point opened_ = Clock::now();
  Clock::time_point deadline_ = Clock::time_point::max();
  Clock::time_point timer_due_ = Clock::time_point::max();
  size_t progress_ = 0;
  State state_ = State::kReading;
  bool watching_ = false;

  std::vector<char> buffer_;
  Reservation buffer_memory_;
  std::string_view unread_;
  bool buffer_was_full_ = false;
  // Null between requests.
  std::unique_ptr<RequestParser> parser_;
  // Set for a large request, and then for a large answer.
  std::unique_ptr<TransferGate::Transfer> transfer_;
  // The part of the request that has been reported to transfer_.
  int64_t reported_bytes_ = 0;
  // Keeps the connection alive while it waits for admission, when no callback holds it.
  std::shared_ptr<HttpConnection> self_while_queued_;

  std::string head_;
  std::string body_;
  Reservation body_memory_;
  // Set while a streamed response is sent.
  std::shared_ptr<BodyStream> stream_;
  Step after_answer_ = nullptr;
};

}  // namespace

std::shared_ptr<net::Connection> NewHttpConnection(std::unique_ptr<net::Socket> socket,
                                                   HttpContext& context) {
  return std::make_shared<HttpConnection>(std::move(socket), context);
}

}  // namespace onnxd
