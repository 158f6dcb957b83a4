// Sockets, TLS and time limits, on Asio. An idle connection costs one small buffer and no thread.
#include "server/http/transport/http_server.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <boost/asio/dispatch.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/strip.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/address.h"
#include "server/http/routes/routes.h"
#include "server/http/transport/request_parser.h"
#include "server/http/transport/tls_context.h"

namespace onnxd {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Strand = asio::strand<asio::io_context::executor_type>;
using Socket = asio::basic_stream_socket<tcp, Strand>;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Strand>;

constexpr size_t kIdleBuffer = 4 << 10;
constexpr size_t kBusyBuffer = 128 << 10;
// Moving less than this does not count as progress, so trickling bytes keeps nothing open.
constexpr size_t kProgressBytes = 1 << 10;
// How long the rest of a refused body is read and dropped, so that its sender sees the answer.
constexpr auto kLinger = 10s;
// At shutdown, how long an idle connection gets for a request that is already on its way.
constexpr auto kLastCall = 200ms;

class Connection;

// What a listener shares with its connections.
struct Site {
  TransportOptions options;
  HttpRole role;
  HttpHandler handler;
  std::atomic<bool> closing = false;
  std::mutex mutex;
  std::condition_variable emptied;
  absl::flat_hash_map<Connection*, std::weak_ptr<Connection>> connections;  // Guarded by mutex.
};

std::string PeerOf(const Socket& socket) {
  error_code error;
  const tcp::endpoint peer = socket.remote_endpoint(error);
  if (error) return {};
  asio::ip::address address = peer.address();
  if (address.is_v6() && address.to_v6().is_v4_mapped()) {
    address = asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6());
  }
  return JoinHostPort(address.to_string(), peer.port());
}

// Reads a request, waits for its answer, sends that, and starts again. It runs on its strand.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Site& site, Socket socket, SSL_CTX* tls)
      : site_(site),
        work_(socket.get_executor().get_inner_executor()),
        socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        peer_(PeerOf(socket_)) {
    error_code ignored;
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
    if (tls != nullptr) tls_.emplace(socket_, SSL_new(tls));
  }

  ~Connection() {
    parser_.reset();
    const std::lock_guard lock(site_.mutex);
    site_.connections.erase(this);
    site_.emptied.notify_all();
  }

  // From any thread.
  void Post(void (Connection::*step)()) {
    asio::post(socket_.get_executor(), [self = shared_from_this(), step] { (*self.*step)(); });
  }

  void Start() {
    Allow(site_.options.idle_timeout);
    if (!tls_) return NextRequest();
    tls_->async_handshake(asio::ssl::stream_base::server,
                          [self = shared_from_this()](error_code error) {
                            error ? self->Close() : self->NextRequest();
                          });
  }

  void CloseIfIdle() {
    if (parser_ == nullptr && socket_.is_open()) Allow(kLastCall);
  }

  void Close() {
    if (waiting_) parser_->exchange()->Cancel();
    error_code ignored;
    std::ignore = socket_.close(ignored);
    timer_.cancel();
  }

 private:
  // Closes the connection after `time`, or with zero never. Moving the deadline on is cheap, since
  // the timer only learns of it when it fires.
  void Allow(Clock::duration time) {
    progress_ = 0;
    deadline_ = time == 0s ? Clock::time_point::max() : Clock::now() + time;
    if (deadline_ < alarm_) SetAlarm();
  }

  void SetAlarm() {
    alarm_ = deadline_;
    if (alarm_ == Clock::time_point::max() || !socket_.is_open()) return;
    timer_.expires_at(alarm_);
    timer_.async_wait([self = shared_from_this()](error_code error) {
      if (!error) Clock::now() >= self->deadline_ ? self->Close() : self->SetAlarm();
    });
  }

  void NoteProgress(size_t bytes) {
    progress_ += bytes;
    if (progress_ >= kProgressBytes) Allow(site_.options.idle_timeout);
  }

  void NextRequest() {
    parser_.reset();
    Allow(site_.closing ? kLastCall : site_.options.idle_timeout);
    if (!unread_.empty()) return Parse();
    if (buffer_.size() != kIdleBuffer) buffer_ = std::vector<char>(kIdleBuffer);
    Read();
  }

  void Read() {
    const size_t kept = unread_.size();
    if (kept > 0) std::memmove(buffer_.data(), unread_.data(), kept);
    if (std::exchange(buffer_was_full_, false) || kept == buffer_.size())
      buffer_.resize(kBusyBuffer);
    const auto room = asio::buffer(buffer_) + kept;
    auto done = [self = shared_from_this(), kept](error_code error, size_t size) {
      if (error) return self->Close();
      self->buffer_was_full_ = kept + size == self->buffer_.size();
      self->unread_ = {self->buffer_.data(), kept + size};
      if (self->parser_ != nullptr && self->parser_->head_is_whole()) self->NoteProgress(size);
      self->Parse();
    };
    tls_ ? tls_->async_read_some(room, std::move(done))
         : socket_.async_read_some(room, std::move(done));
  }

  void Parse() {
    if (parser_ == nullptr) {
      parser_ = std::make_unique<RequestParser>(
          site_.handler, HttpRequest{.peer = peer_, .tls = tls_.has_value()});
      Allow(site_.options.idle_timeout);
    }
    switch (parser_->Feed(unread_)) {
      case RequestParser::Next::kRead:
        return Read();
      case RequestParser::Next::kContinue:
        head_ = "HTTP/1.1 100 Continue\r\n\r\n";
        return Write(&Connection::Read);
      case RequestParser::Next::kAnswer:
        return Answer(std::move(parser_->answer()));
      case RequestParser::Next::kFinish:
        return Finish();
    }
  }

  void Finish() {
    Allow(0s);
    waiting_ = true;
    parser_->exchange()->Finish([self = shared_from_this()](HttpResponse response) {
      asio::dispatch(self->socket_.get_executor(),
                     [self, response = std::move(response)]() mutable {
                       self->waiting_ = false;
                       self->Answer(std::move(response));
                     });
    });
    if (waiting_ && !watching_) WatchForHangUp();
  }

  void WatchForHangUp() {
    watching_ = true;
    socket_.async_wait(Socket::wait_read, [self = shared_from_this()](error_code error) {
      self->watching_ = false;
      if (error || !self->waiting_ || !self->socket_.is_open()) return;
      pollfd state{.fd = self->socket_.native_handle(), .events = POLLRDHUP | POLLIN};
      // Bytes that wait without a hang-up are the next request, and end the watch.
      if (poll(&state, 1, 0) == 0) return self->WatchForHangUp();
      if (state.revents != POLLIN) self->Close();
    });
  }

  void Answer(HttpResponse response) {
    const auto max_age = site_.options.max_connection_age;
    response.close = response.close || !parser_->can_keep_alive() || site_.closing ||
                     (max_age > 0s && Clock::now() - opened_ >= max_age);
    head_ = parser_->ResponseHead(response);
    body_ = std::move(response.body);
    // An answer that a slow reader leaves waiting is memory in use. It is sent even if over budget.
    if (body_.size() > kBusyBuffer) {
      if (auto room = Reservation::Make(std::ssize(body_)); room.ok())
        body_room_ = *std::move(room);
    }
    Allow(site_.options.idle_timeout);
    Write(response.close ? &Connection::HangUp : &Connection::NextRequest);
  }

  // Sends head_ and body_ from `sent` on.
  void Write(void (Connection::*then)(), size_t sent = 0) {
    if (sent == head_.size() + body_.size()) {
      body_ = std::string();
      body_.shrink_to_fit();
      body_room_ = {};
      return (this->*then)();
    }
    const std::array<asio::const_buffer, 2> rest = {
        asio::buffer(head_) + sent, asio::buffer(body_) + (sent - std::min(sent, head_.size()))};
    auto done = [self = shared_from_this(), then, sent](error_code error, size_t size) {
      if (error) return self->Close();
      self->NoteProgress(size);
      self->Write(then, sent + size);
    };
    tls_ ? tls_->async_write_some(rest, std::move(done))
         : socket_.async_write_some(rest, std::move(done));
  }

  // Closing with bytes unread would reset the connection, and the client would lose the answer.
  void HangUp() {
    if (parser_->is_whole() && unread_.empty()) return Close();
    parser_.reset();
    error_code ignored;
    std::ignore = socket_.shutdown(Socket::shutdown_send, ignored);
    buffer_.resize(kBusyBuffer);
    Allow(site_.closing ? Clock::duration(kLastCall) : kLinger);
    DropInput();
  }

  void DropInput() {
    socket_.async_read_some(asio::buffer(buffer_),
                            [self = shared_from_this()](error_code error, size_t) {
                              error ? self->Close() : self->DropInput();
                            });
  }

  Site& site_;
  // Keeps the threads running while an answer is due from elsewhere.
  asio::executor_work_guard<asio::io_context::executor_type> work_;
  Socket socket_;
  std::optional<asio::ssl::stream<Socket&>> tls_;
  Timer timer_;
  const std::string peer_;
  const Clock::time_point opened_ = Clock::now();
  Clock::time_point deadline_ = Clock::time_point::max();
  Clock::time_point alarm_ = Clock::time_point::max();
  size_t progress_ = 0;

  std::vector<char> buffer_;
  std::string_view unread_;
  bool buffer_was_full_ = false;
  // Null between requests.
  std::unique_ptr<RequestParser> parser_;
  bool waiting_ = false;
  bool watching_ = false;
  std::string head_;
  std::string body_;
  Reservation body_room_;
};

// Leaves file descriptors for the store and the other listeners.
size_t MaxConnections(HttpRole role) {
  rlimit files{.rlim_cur = 1024};
  getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur / (role == HttpRole::kMetrics ? 8 : 2);
}

class Listener final : public HttpServer {
 public:
  Listener(const TransportOptions& options, HttpRole role, HttpHandler handler)
      : site_{.options = options, .role = role, .handler = std::move(handler)} {}

  ~Listener() override { Listener::Shutdown({}); }

  absl::Status Listen() {
    const TransportOptions& options = site_.options;
    const bool is_rest = site_.role == HttpRole::kRest;
    const int port = is_rest ? options.http_port : options.metrics_port;
    if (is_rest && !options.tls.certificate_file.empty()) {
      ASSIGN_OR_RETURN(tls_, TlsContext::Create(options.tls));
    }
    try {
      const std::string_view host = absl::StripSuffix(absl::StripPrefix(options.host, "["), "]");
      const auto found =
          tcp::resolver(io_).resolve(host, absl::StrCat(port), tcp::resolver::passive);
      // A name such as localhost has an address of each kind, and most clients try both.
      tcp::endpoint address = *found.begin();
      for (const auto& entry : found) {
        if (entry.endpoint().address().is_v4()) address = entry.endpoint();
      }
      acceptor_ = Acceptor(acceptor_.get_executor(), address);
      acceptor_.non_blocking(true);
      port_ = acceptor_.local_endpoint().port();
    } catch (const boost::system::system_error& error) {
      return absl::UnavailableError(absl::StrFormat("cannot listen on %s port %d: %s",
                                                    Printable(options.host), port,
                                                    error.code().message()));
    }
    AwaitClients();
    for (int i = 0; i < (is_rest ? options.threads : 1); ++i)
      threads_.emplace_back([this] { io_.run(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  void Shutdown(std::chrono::system_clock::time_point deadline) override {
    if (threads_.empty() || site_.closing.exchange(true)) return;
    asio::post(acceptor_.get_executor(), [this] {
      // Clients in the backlog believe that they are connected.
      AcceptAll();
      error_code ignored;
      std::ignore = acceptor_.close(ignored);
      pause_.cancel();
      const std::lock_guard lock(site_.mutex);
      stopped_ = true;
      site_.emptied.notify_all();
    });
    std::unique_lock lock(site_.mutex);
    site_.emptied.wait(lock, [&] { return stopped_; });
    lock.unlock();
    TellAll(&Connection::CloseIfIdle);
    lock.lock();
    site_.emptied.wait_until(lock, deadline, [&] { return site_.connections.empty(); });
    lock.unlock();
    TellAll(&Connection::Close);
  }

 private:
  using Acceptor = asio::basic_socket_acceptor<tcp, Strand>;

  void AwaitClients() {
    acceptor_.async_wait(Acceptor::wait_read, [this](error_code error) {
      if (error) return;
      if (AcceptAll()) return AwaitClients();
      pause_.expires_after(50ms);
      pause_.async_wait([this](error_code) { AwaitClients(); });
    });
  }

  // False if there is no room for more just now.
  bool AcceptAll() {
    while (true) {
      if (const std::lock_guard lock(site_.mutex);
          site_.connections.size() >= MaxConnections(site_.role)) {
        return false;
      }
      error_code error;
      Socket socket = acceptor_.accept(asio::make_strand(io_), error);
      if (error) return error == asio::error::would_block;
      const auto connection =
          std::make_shared<Connection>(site_, std::move(socket), tls_ ? tls_->Current() : nullptr);
      connection->Post(&Connection::Start);
      const std::lock_guard lock(site_.mutex);
      site_.connections.emplace(connection.get(), connection);
    }
  }

  void TellAll(void (Connection::*step)()) {
    std::vector<std::weak_ptr<Connection>> all;
    {
      const std::lock_guard lock(site_.mutex);
      for (const auto& [key, connection] : site_.connections) all.push_back(connection);
    }
    for (const std::weak_ptr<Connection>& each : all) {
      if (const std::shared_ptr<Connection> connection = each.lock()) connection->Post(step);
    }
  }

  Site site_;
  std::optional<TlsContext> tls_;
  asio::io_context io_;
  Acceptor acceptor_{asio::make_strand(io_)};
  Timer pause_{acceptor_.get_executor()};
  int port_ = 0;
  bool stopped_ = false;  // Guarded by site_.mutex.
  // Last, so that they have ended before the rest is destroyed.
  std::vector<std::jthread> threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Api& api,
                                                              const TransportOptions& options,
                                                              HttpRole role) {
  auto listener = std::make_unique<Listener>(options, role, RestHandler(api, options, role));
  RETURN_IF_ERROR(listener->Listen());
  return listener;
}

}  // namespace onnxd
