#include "server/net/listener.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/ip/v6_only.hpp>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/net/asio_socket.h"
#include "server/net/tls_context.h"

namespace onnxd::net {
namespace {

using namespace std::chrono_literals;
using Acceptor = asio::basic_socket_acceptor<Tcp, Strand>;

// A new connection gets this long to send its request before another may take its place.
constexpr auto kMinIdleTime = 50ms;
constexpr auto kAcceptRetryTime = 10ms;

// Each port gets its own quota of file descriptors, so that no port can starve the other ports or
// the store. A connection's buffers take memory too, so the budget also bounds their number.
size_t MaxConnections(Port port) {
  constexpr int64_t kBudgetBytesEach = 512 << 10;
  rlimit files{.rlim_cur = 1024};
  getrlimit(RLIMIT_NOFILE, &files);
  const auto descriptors = static_cast<int64_t>(std::min<rlim_t>(files.rlim_cur, 1 << 30));
  const int64_t for_sockets = descriptors - std::max<int64_t>(64, descriptors / 8);
  const int64_t share = port == Port::kMetrics ? for_sockets / 8 : for_sockets * 7 / 16;
  return std::clamp<int64_t>(share, 4, std::max<int64_t>(1024, MemoryBudget() / kBudgetBytesEach));
}

// An open descriptor that can be given up to accept a probe when the process has no other left.
class SpareDescriptor {
 public:
  SpareDescriptor() { Acquire(); }
  SpareDescriptor(const SpareDescriptor&) = delete;
  SpareDescriptor& operator=(const SpareDescriptor&) = delete;
  ~SpareDescriptor() { Release(); }

  void Acquire() {
    if (descriptor_ < 0) descriptor_ = open("/", O_PATH | O_CLOEXEC);
  }
  // Returns false if there was no spare descriptor to close.
  bool Release() { return descriptor_ >= 0 && close(std::exchange(descriptor_, -1)) == 0; }

 private:
  int descriptor_ = -1;
};

class AsioListener final : public Listener {
 public:
  AsioListener(TransportOptions options, Port port, ConnectionFactory factory)
      : options_(std::move(options)), kind_(port), factory_(std::move(factory)) {}

  ~AsioListener() override {
    AsioListener::StopAccepting();
    AsioListener::AwaitConnections({});
  }

  absl::Status Listen() {
    const bool is_grpc = kind_ == Port::kGrpc;
    if (kind_ != Port::kMetrics && !options_.tls.certificate_file.empty()) {
      ASSIGN_OR_RETURN(tls_, TlsContext::Create(options_.tls, is_grpc));
    }
    const int port = is_grpc                ? options_.grpc_port
                     : kind_ == Port::kRest ? options_.http_port
                                            : options_.metrics_port;
    try {
      Bind(port);
    } catch (const boost::system::system_error& error) {
      const std::string host = Printable(options_.host);
      const std::string where = is_grpc ? "for gRPC on " + JoinHostPort(host, port)
                                        : absl::StrCat("on ", host, " port ", port);
      std::string message = absl::StrCat("cannot listen ", where, ": ", error.code().message());
      if (error.code() == boost::system::errc::address_in_use) {
        absl::StrAppend(&message, ". Stop the server that has this port, or choose another with ",
                        is_grpc                ? "--grpc-port"
                        : kind_ == Port::kRest ? "--http-port"
                                               : "--metrics-port");
      }
      return absl::UnavailableError(message);
    }
    AwaitClients();
    // gRPC's handlers run on the library's threads, so it needs fewer here. Spare ones would cost
    // each call a wake-up.
    const int threads = kind_ == Port::kRest ? options_.threads
                        : is_grpc            ? (options_.threads + 1) / 2
                                             : 1;
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { io_.run(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  std::vector<std::shared_ptr<Connection>> Connections() const override {
    std::vector<std::shared_ptr<Connection>> all;
    const absl::MutexLock lock(mutex_);
    for (const auto& [id, each] : connections_) {
      if (auto connection = each.lock()) all.push_back(std::move(connection));
    }
    return all;
  }

  void StopAccepting() override {
    if (threads_.empty() || stopping_.exchange(true)) return;
    asio::post(acceptor_.get_executor(), [this] {
      // Clients in the backlog believe that they are connected.
      AcceptAll();
      ErrorCode ignored;
      std::ignore = acceptor_.close(ignored);
      retry_timer_.cancel();
      const absl::MutexLock lock(mutex_);
      stopped_ = true;
    });
    {
      const absl::MutexLock lock(mutex_);
      mutex_.Await(absl::Condition(&stopped_));
    }
    Tell(Connections(), &Connection::Drain);
  }

  void AwaitConnections(std::chrono::system_clock::time_point deadline) override {
    {
      const absl::MutexLock lock(mutex_);
      mutex_.AwaitWithDeadline(absl::Condition(this, &AsioListener::IsEmpty),
                               absl::FromChrono(deadline));
    }
    Tell(Connections(), &Connection::Close);
  }

 private:
  void Bind(int port) {
    const std::string_view host = absl::StripSuffix(absl::StripPrefix(options_.host, "["), "]");
    const auto found = Tcp::resolver(io_).resolve(host, absl::StrCat(port), Tcp::resolver::passive);
    // A name such as localhost has both an IPv4 and an IPv6 address, and most clients try both.
    Tcp::endpoint address = *found.begin();
    for (const auto& entry : found) {
      if (entry.endpoint().address().is_v4()) address = entry.endpoint();
    }
    if (kind_ != Port::kGrpc || !address.address().is_unspecified() || !BindDualStack(port)) {
      acceptor_ = Acceptor(acceptor_.get_executor(), address);
    }
    acceptor_.non_blocking(true);
    port_ = acceptor_.local_endpoint().port();
  }

  // gRPC servers take 0.0.0.0 to mean every IPv6 address too. False on a host without IPv6.
  bool BindDualStack(int port) {
    try {
      Acceptor acceptor(acceptor_.get_executor(), Tcp::v6());
      acceptor.set_option(asio::ip::v6_only(false));
      acceptor.set_option(Acceptor::reuse_address(true));
      acceptor.bind(Tcp::endpoint(Tcp::v6(), port));
      acceptor.listen();
      acceptor_ = std::move(acceptor);
      return true;
    } catch (const boost::system::system_error&) {
      return false;
    }
  }

  void AwaitClients() {
    acceptor_.async_wait(Acceptor::wait_read, [this](ErrorCode error) {
      if (error || !acceptor_.is_open()) return;
      if (AcceptAll()) return AwaitClients();
      CloseLongestIdle();
      retry_timer_.expires_after(kAcceptRetryTime);
      retry_timer_.async_wait([this](ErrorCode) { AwaitClients(); });
    });
  }

  // False if a client is left waiting, for lack of a descriptor or because of the limit.
  bool AcceptAll() {
    const size_t limit = MaxConnections(kind_);
    spare_.Acquire();
    while (true) {
      pollfd waiting{.fd = acceptor_.native_handle(), .events = POLLIN};
      if (poll(&waiting, 1, 0) == 0) return true;
      if (const absl::MutexLock lock(mutex_); connections_.size() >= limit) return false;
      ErrorCode error;
      TcpSocket socket = acceptor_.accept(asio::make_strand(io_), error);
      if (error == asio::error::no_descriptors && spare_.Release()) continue;
      if (error) return error == asio::error::would_block;
      Add(std::move(socket));
    }
  }

  void Add(TcpSocket accepted) {
    const uint64_t id = ++last_id_;
    auto owned = std::make_unique<AsioSocket>(std::move(accepted), tls_ ? tls_->Current() : nullptr,
                                              [this, id] {
                                                const absl::MutexLock lock(mutex_);
                                                connections_.erase(id);
                                              });
    AsioSocket* socket = owned.get();
    const std::shared_ptr<Connection> connection = factory_(std::move(owned));
    {
      const absl::MutexLock lock(mutex_);
      connections_.emplace(id, connection);
    }
    socket->Post([this, socket, connection] {
      if (!socket->has_tls()) return connection->Start();
      if (options_.idle_timeout > 0s) {
        socket->SetTimer(Clock::now() + options_.idle_timeout,
                         [connection] { connection->Close(); });
      }
      socket->Handshake([this, socket, connection](bool ok) {
        if (!ok) return connection->Close();
        socket->CancelTimer();
        connection->Start();
        // CancelTimer above may have cancelled the timer of an earlier Drain.
        if (stopping_) connection->Drain();
      });
    });
  }

  // Closes up to an eighth of the connections, so that a long backlog clears quickly.
  void CloseLongestIdle() {
    std::vector<std::shared_ptr<Connection>> all = Connections();
    const size_t count = all.size() / 8 + 1;
    const Clock::time_point latest = Clock::now() - kMinIdleTime;
    std::vector<std::pair<Clock::time_point, size_t>> idle;
    for (size_t i = 0; i < all.size(); ++i) {
      if (const auto since = all[i]->idle_since(); since <= latest) idle.emplace_back(since, i);
    }
    std::ranges::sort(idle);
    idle.resize(std::min(idle.size(), count));
    for (const auto& [since, i] : idle) {
      all[i]->socket().Post([connection = all[i], latest] {
        if (connection->idle_since() <= latest) connection->Close();
      });
    }
  }

  static void Tell(const std::vector<std::shared_ptr<Connection>>& connections,
                   void (Connection::*step)()) {
    for (const std::shared_ptr<Connection>& connection : connections) {
      connection->socket().Post([connection, step] { (*connection.*step)(); });
    }
  }

  bool IsEmpty() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return connections_.empty(); }

  const TransportOptions options_;
  const Port kind_;
  const ConnectionFactory factory_;
  int port_ = 0;
  std::atomic<bool> stopping_ = false;

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, std::weak_ptr<Connection>> connections_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;

  asio::io_context io_;
  // These members are accessed only on the acceptor's strand.
  Acceptor acceptor_{asio::make_strand(io_)};
  Timer retry_timer_{acceptor_.get_executor()};
  std::optional<TlsContext> tls_;
  SpareDescriptor spare_;
  uint64_t last_id_ = 0;

  // Declared last, so that the threads are joined before the other members are destroyed.
  std::vector<std::jthread> threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const TransportOptions& options,
                                                          Port port, ConnectionFactory factory) {
  auto listener = std::make_unique<AsioListener>(options, port, std::move(factory));
  RETURN_IF_ERROR(listener->Listen());
  return listener;
}

}  // namespace onnxd::net
