// A TCP connection, with or without TLS, as gRPC and REST use it. It hides Asio, which is slow to
// compile.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/any_invocable.h"

namespace onnxd::net {

using Clock = std::chrono::steady_clock;

// Each socket has a strand: its callbacks run one at a time, on the listener's threads, and must
// not block. Methods are called on the strand unless they say otherwise. A callback keeps the
// socket's owner alive by capturing it.
class Socket {
 public:
  using Task = absl::AnyInvocable<void()>;
  // Takes the number of bytes moved, or 0 if the connection has ended.
  using IoCallback = absl::AnyInvocable<void(size_t)>;

  struct Address {
    sockaddr_storage data{};
    socklen_t size = 0;
  };

  virtual ~Socket() = default;

  // The next six methods may be called from any thread.

  // Runs `task` on the strand. Dispatch runs it at once if this thread is on the strand.
  virtual void Post(Task task) = 0;
  virtual void Dispatch(Task task) = 0;
  // "127.0.0.1:5000" or "[::1]:5000".
  virtual const std::string& peer() const = 0;
  virtual const Address& peer_address() const = 0;
  virtual const Address& local_address() const = 0;
  virtual bool has_tls() const = 0;

  // One read and one write may be in progress at a time. Either may move only part of the bytes,
  // which must stay valid until the callback. A write needs at least one byte.
  virtual void Read(std::span<char> buffer, IoCallback done) = 0;
  virtual void Write(std::span<const std::string_view> pieces, IoCallback done) = 0;
  // Sends as much as the kernel accepts without blocking; with TLS it always sends 0 bytes. Any
  // thread may call it, but not during a Write or Close.
  virtual size_t TryWrite(std::span<const std::string_view> pieces) = 0;

  // Calls `done(true)` if the peer hangs up, or `done(false)` if it sends bytes or Close is called.
  // It reads nothing, so to watch on past unread bytes, call it again with a `delay`.
  virtual void WatchForHangUp(Clock::duration delay, absl::AnyInvocable<void(bool)> done) = 0;
  // Runs `task` at `time`, unless the timer is set again or the socket is closed first.
  virtual void SetTimer(Clock::time_point time, Task task) = 0;

  // Half-closes the connection. Later reads give raw bytes, even with TLS.
  virtual void ShutDownSending() = 0;
  // Reads and writes in progress complete with 0 bytes.
  virtual void Close() = 0;
  virtual bool is_open() const = 0;
};

}  // namespace onnxd::net
