#include "server/grpc/grpc_connection.h"

#include <grpc/event_engine/slice_buffer.h>
#include <spdlog/spdlog.h>

#include <cstring>
#include <deque>
#include <optional>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"

namespace onnxd {
namespace {

using namespace std::chrono_literals;
using grpc_event_engine::experimental::EventEngine;
using grpc_event_engine::experimental::Slice;
using grpc_event_engine::experimental::SliceBuffer;
using Callback = absl::AnyInvocable<void(absl::Status)>;

// The small read buffer holds the largest frame. The large one is used while reads fill the buffer.
constexpr size_t kSmallBuffer = FlowThrottle::kMaxFrameBytes + 1024;
constexpr size_t kLargeBuffer = 128 << 10;
// A connection that buffers no more than this is always read, so that health probes get through.
constexpr int64_t kAlwaysAllowedBytes = 64 << 10;
constexpr auto kPauseTime = 10ms;
// At shutdown, how long a connection without calls has to heed the library's GOAWAY.
constexpr auto kDrainTime = 200ms;
// How long a client has to close its side, once the library has ended the connection.
constexpr auto kLingerTime = 2s;
// A client that leaves this many of FlowThrottle's frames unread is disconnected.
constexpr size_t kMaxUnsentFrames = 4096;

absl::Status ClosedError() { return absl::UnavailableError("the connection is closed"); }

// The bytes from one connection that the library has not freed yet. They can outlive the
// connection.
struct HeldBytes {
  std::shared_ptr<FlowControl> flow;
  std::atomic<int64_t> count = 0;

  void Add(int64_t bytes) {
    count += bytes;
    flow->ungated_bytes += bytes;
  }
};

// Uninitialized bytes, to be read into.
struct Block {
  explicit Block(size_t size) : data(std::make_unique_for_overwrite<char[]>(size)), size(size) {}

  std::unique_ptr<char[]> data;
  size_t size;
  Reservation memory;
};

// The first `size` bytes of a block, which is counted until the library frees it.
Slice CountedSlice(Block block, size_t size, std::shared_ptr<HeldBytes> held) {
  struct Owner {
    std::shared_ptr<HeldBytes> held;
    Block block;
  };
  held->Add(static_cast<int64_t>(block.size));
  auto* owner = new Owner{std::move(held), std::move(block)};
  const auto release = [](void* pointer) {
    const std::unique_ptr<Owner> freed(static_cast<Owner*>(pointer));
    freed->held->Add(-static_cast<int64_t>(freed->block.size));
  };
  return Slice(grpc_slice_new_with_user_data(owner->block.data.get(), size, release, owner));
}

// Reading happens on the socket's strand. Writing starts on the library's threads, which saves a
// thread switch per reply, so a mutex guards the write state and the throttle.
class GrpcConnection final : public net::Connection,
                             public std::enable_shared_from_this<GrpcConnection> {
 public:
  GrpcConnection(std::unique_ptr<net::Socket> socket, std::shared_ptr<FlowControl> flow,
                 std::function<void(std::unique_ptr<GrpcEndpoint>)> accept)
      : Connection(std::move(socket)),
        held_(std::make_shared<HeldBytes>(std::move(flow))),
        accept_(std::move(accept)) {}

  void Start() override;

  void Drain() override {
    draining_ = true;
    if (lingering_) return Close();
    if (!paused_) CloseOnceIdle();
  }

  void Close() override {
    {
      const absl::MutexLock lock(mutex_);
      closed_ = true;
      socket().Close();
      if (throttle_) throttle_->Clear();
    }
    ContinueReading();
  }

  // Ends the connection once the library is done with it. Closing a socket that still receives
  // bytes would reset it, and the client would lose the last replies. So this half-closes, and
  // drops what arrives until the client closes too.
  void Linger() {
    absl::ReleasableMutexLock lock(mutex_);
    const bool is_flushed = !closed_ && !writing_;
    closed_ = true;
    throttle_->Clear();
    lock.Release();
    if (!is_flushed || draining_) return Close();
    lingering_ = true;
    ready_.Clear();
    if (on_read_ != nullptr) std::exchange(on_read_, nullptr)(ClosedError());
    socket().ShutDownSending();
    socket().SetTimer(net::Clock::now() + kLingerTime,
                      [self = shared_from_this()] { self->Close(); });
    if (!reading_) DropInput();
  }

  // The endpoint's calls, from any thread. No callback runs before they return.

  void Read(Callback done, SliceBuffer* target) {
    socket().Dispatch([self = shared_from_this(), done = std::move(done), target]() mutable {
      self->on_read_ = std::move(done);
      self->read_target_ = target;
      if (self->ready_.Length() == 0 && self->socket().is_open()) return self->ContinueReading();
      self->Post(&GrpcConnection::ContinueReading);
    });
  }

  bool Write(Callback done, SliceBuffer& data) {
    std::vector<std::string_view> pieces;
    pieces.reserve(data.Count());
    for (size_t i = 0; i < data.Count(); ++i) pieces.push_back(data[i].as_string_view());
    const absl::MutexLock lock(mutex_);
    if (!closed_) throttle_->FromLibrary(pieces, outgoing_);
    Flush();
    if (throttle_->has_frames_for_library()) Post(&GrpcConnection::Poll);
    if (!writing_) return true;
    on_written_ = std::move(done);
    return false;
  }

  void Post(void (GrpcConnection::*step)()) {
    socket().Post([self = shared_from_this(), step] { (*self.*step)(); });
  }

  int64_t ungated_bytes() {
    const absl::MutexLock lock(mutex_);
    return held_->count + (throttle_ ? throttle_->ungated_bytes() : 0);
  }

  void Shed() {
    const absl::Status reason = absl::ResourceExhaustedError(
        "requests that are still arriving have filled their quarter of --memory-budget, and this "
        "connection holds the most");
    spdlog::warn("gRPC client {}: {}", socket().peer(), reason.message());
    bool freed = false;
    {
      const absl::MutexLock lock(mutex_);
      freed = throttle_ && throttle_->RefuseIncomplete(reason, /*with_turn=*/false);
    }
    freed ? Poll() : Close();
  }

 private:
  // Answers the library's Read if there is something to give it, and otherwise reads the socket.
  void ContinueReading() {
    if (on_read_ == nullptr) return;
    if (ready_.Length() > 0) {
      read_target_->Clear();
      read_target_->Swap(ready_);
      return std::exchange(on_read_, nullptr)(absl::OkStatus());
    }
    if (!socket().is_open()) return std::exchange(on_read_, nullptr)(ClosedError());
    if (reading_ || paused_) return;
    if (ReceiveBuffersAreFull(*held_->flow) && ungated_bytes() > kAlwaysAllowedBytes)
      return Pause();
    reading_ = true;
    socket().Read({buffer_.data.get() + unread_, buffer_.size - unread_},
                  [self = shared_from_this()](size_t size) { self->OnRead(size); });
  }

  void Pause() {
    paused_ = true;
    socket().SetTimer(net::Clock::now() + kPauseTime, [self = shared_from_this()] {
      self->paused_ = false;
      if (self->draining_) self->CloseOnceIdle();
      self->ContinueReading();
    });
  }

  void DropInput() {
    socket().Read({buffer_.data.get(), buffer_.size},
                  [self = shared_from_this()](size_t size) { self->OnRead(size); });
  }

  void OnRead(size_t size) {
    reading_ = false;
    if (size == 0 || !socket().is_open()) return Close();
    if (lingering_) return DropInput();
    const std::string_view bytes(buffer_.data.get(), unread_ + size);
    absl::ReleasableMutexLock lock(mutex_);
    const absl::StatusOr<size_t> whole = throttle_->FromClient(bytes);
    if (whole.ok()) PassToLibrary(bytes, *whole);
    TakeThrottleFrames();
    lock.Release();
    whole.ok() ? ContinueReading() : Close();
  }

  // Queues the first `whole` of the buffer's `bytes`, and moves the rest, which is an incomplete
  // frame, to the front of the next read's buffer.
  void PassToLibrary(std::string_view bytes, size_t whole) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const std::string_view rest = bytes.substr(whole);
    const bool was_large = buffer_.size == kLargeBuffer;
    const bool wants_large =
        was_large ? bytes.size() >= kSmallBuffer || !rest.empty() : bytes.size() == buffer_.size;
    // A large buffer that is nearly full is handed over, and not copied.
    const bool hands_over = whole >= kLargeBuffer / 8 * 7;
    std::optional<Block> previous;
    if (hands_over || wants_large != was_large) {
      Reservation memory =
          Reservation::Make(wants_large ? kLargeBuffer : 0).value_or(Reservation());
      previous = std::exchange(buffer_, Block(memory.bytes() > 0 ? kLargeBuffer : kSmallBuffer));
      buffer_.memory = std::move(memory);
    }
    if (whole > 0) {
      Block block = hands_over ? *std::move(previous) : CountedCopy(bytes.substr(0, whole));
      ready_.Append(CountedSlice(std::move(block), whole, held_));
    }
    std::memmove(buffer_.data.get(), rest.data(), rest.size());
    unread_ = rest.size();
  }

  // Frames cannot be dropped, so if they do not fit the budget, their requests are refused instead.
  Block CountedCopy(std::string_view frames) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    absl::StatusOr<Reservation> memory = Reservation::Make(std::ssize(frames));
    if (!memory.ok() && held_->count > kAlwaysAllowedBytes) {
      throttle_->RefuseIncomplete(memory.status(), /*with_turn=*/true);
    }
    Block copy(frames.size());
    std::ranges::copy(frames, copy.data.get());
    copy.memory = std::move(memory).value_or(Reservation());
    return copy;
  }

  void Poll() {
    {
      const absl::MutexLock lock(mutex_);
      throttle_->Poll();
      TakeThrottleFrames();
    }
    ContinueReading();
  }

  // Call this on the strand.
  void TakeThrottleFrames() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (throttle_->has_frames_for_library()) {
      ready_.Append(Slice::FromCopiedBuffer(throttle_->TakeFramesForLibrary()));
    }
    Flush();
  }

  // Adds the throttle's own frames to outgoing_, and sends what the socket takes at once.
  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (std::string frames = throttle_->TakeFramesForClient(); !frames.empty()) {
      outgoing_.push_back(own_frames_.emplace_back(std::move(frames)));
      if (own_frames_.size() == kMaxUnsentFrames) Post(&GrpcConnection::Close);
    }
    if (!writing_) {
      while (!closed_ && !outgoing_.empty() && Consume(socket().TryWrite(outgoing_))) {
      }
      writing_ = closed_ || !outgoing_.empty();
      writing_ ? Post(&GrpcConnection::ContinueWriting) : own_frames_.clear();
    }
    NoteActivity();
  }

  void NoteActivity() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool busy = throttle_->open_streams() > 0 || writing_;
    if (busy != (idle_since() == kBusy)) set_idle_since(busy ? kBusy : net::Clock::now());
  }

  // Drops the bytes that were sent. False if there were none.
  bool Consume(size_t sent) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto piece = outgoing_.begin();
    size_t left = sent;
    for (; piece != outgoing_.end() && left >= piece->size(); ++piece) left -= piece->size();
    if (left > 0) piece->remove_prefix(left);
    outgoing_.erase(outgoing_.begin(), piece);
    return sent > 0;
  }

  void ContinueWriting() {
    absl::ReleasableMutexLock lock(mutex_);
    if (!closed_ && !outgoing_.empty()) {
      return socket().Write(outgoing_,
                            [self = shared_from_this()](size_t sent) { self->OnWritten(sent); });
    }
    const absl::Status status = outgoing_.empty() && !closed_ ? absl::OkStatus() : ClosedError();
    outgoing_.clear();
    own_frames_.clear();
    writing_ = false;
    NoteActivity();
    Callback done = std::exchange(on_written_, nullptr);
    lock.Release();
    if (done) done(status);
  }

  void OnWritten(size_t sent) {
    if (sent == 0) Close();
    {
      const absl::MutexLock lock(mutex_);
      Consume(sent);
    }
    ContinueWriting();
  }

  void CloseOnceIdle() {
    socket().SetTimer(net::Clock::now() + kDrainTime, [self = shared_from_this()] {
      if (self->idle_since() <= net::Clock::now() - kDrainTime) return self->Close();
      if (!self->paused_) self->CloseOnceIdle();
    });
  }

  const std::shared_ptr<HeldBytes> held_;
  const std::function<void(std::unique_ptr<GrpcEndpoint>)> accept_;

  // These members are accessed only on the strand.
  Block buffer_{kSmallBuffer};
  size_t unread_ = 0;
  // Whole frames that the library has not been given yet.
  SliceBuffer ready_;
  Callback on_read_;
  SliceBuffer* read_target_ = nullptr;
  bool reading_ = false;
  bool paused_ = false;
  bool draining_ = false;
  bool lingering_ = false;

  absl::Mutex mutex_;
  // Null until Start.
  std::unique_ptr<FlowThrottle> throttle_ ABSL_GUARDED_BY(mutex_);
  // Views of the library's write and of own_frames_.
  std::vector<std::string_view> outgoing_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> own_frames_ ABSL_GUARDED_BY(mutex_);
  // Whether a call of ContinueWriting is pending. That call will invoke on_written_.
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  Callback on_written_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// The library owns this, and closes the connection by destroying it.
class SocketEndpoint final : public GrpcEndpoint {
 public:
  explicit SocketEndpoint(std::shared_ptr<GrpcConnection> connection)
      : connection_(std::move(connection)),
        peer_(Resolved(connection_->socket().peer_address())),
        local_(Resolved(connection_->socket().local_address())) {}
  ~SocketEndpoint() override { connection_->Post(&GrpcConnection::Linger); }

  bool Read(Callback on_read, SliceBuffer* buffer, ReadArgs /*args*/) override {
    connection_->Read(std::move(on_read), buffer);
    return false;
  }
  bool Write(Callback on_writable, SliceBuffer* data, WriteArgs /*args*/) override {
    return connection_->Write(std::move(on_writable), *data);
  }
  const EventEngine::ResolvedAddress& GetPeerAddress() const override { return peer_; }
  const EventEngine::ResolvedAddress& GetLocalAddress() const override { return local_; }
  std::shared_ptr<TelemetryInfo> GetTelemetryInfo() const override { return nullptr; }

 private:
  static EventEngine::ResolvedAddress Resolved(const net::Socket::Address& address) {
    return {reinterpret_cast<const sockaddr*>(&address.data), address.size};
  }

  const std::shared_ptr<GrpcConnection> connection_;
  const EventEngine::ResolvedAddress peer_;
  const EventEngine::ResolvedAddress local_;
};

void GrpcConnection::Start() {
  {
    const absl::MutexLock lock(mutex_);
    throttle_ =
        std::make_unique<FlowThrottle>(*held_->flow, socket().peer(), [weak = weak_from_this()] {
          if (const auto self = weak.lock()) self->Post(&GrpcConnection::Poll);
        });
  }
  accept_(std::make_unique<SocketEndpoint>(shared_from_this()));
}

}  // namespace

std::shared_ptr<net::Connection> NewGrpcConnection(
    std::unique_ptr<net::Socket> socket, std::shared_ptr<FlowControl> flow,
    std::function<void(std::unique_ptr<GrpcEndpoint>)> accept) {
  return std::make_shared<GrpcConnection>(std::move(socket), std::move(flow), std::move(accept));
}

bool ReceiveBuffersAreFull(const FlowControl& flow) {
  return flow.ungated_bytes > MemoryBudget() / 4;
}

void ShedLargestBuffer(std::span<const std::shared_ptr<net::Connection>> connections) {
  GrpcConnection* largest = nullptr;
  int64_t most = kAlwaysAllowedBytes;
  for (const std::shared_ptr<net::Connection>& each : connections) {
    auto* connection = static_cast<GrpcConnection*>(each.get());
    if (const int64_t bytes = connection->ungated_bytes(); bytes > most) {
      std::tie(largest, most) = std::pair(connection, bytes);
    }
  }
  if (largest != nullptr) largest->Post(&GrpcConnection::Shed);
}

}  // namespace onnxd
