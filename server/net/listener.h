// Accepts connections for gRPC, REST or metrics: the port, the threads, TLS, and the limit on open
// connections.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/transport_options.h"
#include "server/net/socket.h"

namespace onnxd::net {

// A protocol's side of one socket. The virtual methods are called on the socket's strand.
class Connection {
 public:
  explicit Connection(std::unique_ptr<Socket> socket) : socket_(std::move(socket)) {}
  virtual ~Connection() = default;

  // Called after the TLS handshake, if there is one.
  virtual void Start() = 0;
  // The server is stopping: close as soon as no request is in progress.
  virtual void Drain() = 0;
  // May be called more than once, and before Start.
  virtual void Close() = 0;

  Socket& socket() const { return *socket_; }
  // At its limit, the listener closes the connections that have been idle the longest.
  Clock::time_point idle_since() const { return idle_since_.load(std::memory_order_relaxed); }

 protected:
  // The idle_since() of a busy connection, which must not be closed to make room for a new one.
  static constexpr Clock::time_point kBusy = Clock::time_point::max();

  void set_idle_since(Clock::time_point time) {
    idle_since_.store(time, std::memory_order_relaxed);
  }

 private:
  const std::unique_ptr<Socket> socket_;
  std::atomic<Clock::time_point> idle_since_ = Clock::now();
};

enum class Port : uint8_t { kGrpc, kRest, kMetrics };

// Thread-safe.
class Listener {
 public:
  using ConnectionFactory = std::function<std::shared_ptr<Connection>(std::unique_ptr<Socket>)>;

  static absl::StatusOr<std::unique_ptr<Listener>> Start(const TransportOptions& options, Port port,
                                                         ConnectionFactory factory);
  // Closes every connection, and waits until all have been destroyed.
  virtual ~Listener() = default;

  virtual int port() const = 0;
  virtual std::vector<std::shared_ptr<Connection>> Connections() const = 0;

  // Closes the port, and tells every connection to drain.
  virtual void StopAccepting() = 0;
  // Waits for the connections to end, and closes those that are left at the deadline.
  virtual void AwaitConnections(std::chrono::system_clock::time_point deadline) = 0;
};

}  // namespace onnxd::net
