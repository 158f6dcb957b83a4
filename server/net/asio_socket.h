// The Asio implementation of Socket. Only listener.cc includes this.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <cstring>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "server/api/address.h"
#include "server/net/socket.h"

namespace onnxd::net {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using Strand = asio::strand<asio::io_context::executor_type>;
using TcpSocket = asio::basic_stream_socket<Tcp, Strand>;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Strand>;
using ErrorCode = boost::system::error_code;

class AsioSocket final : public Socket {
 public:
  // `tls` is null for a plain connection.
  AsioSocket(TcpSocket socket, SSL_CTX* tls, Task on_destroyed)
      : work_(socket.get_executor().get_inner_executor()),
        on_destroyed_(std::move(on_destroyed)),
        strand_(socket.get_executor()),
        socket_(std::move(socket)),
        timer_(strand_),
        watch_timer_(strand_) {
    ErrorCode ignored;
    std::ignore = socket_.set_option(Tcp::no_delay(true), ignored);
    const Tcp::endpoint peer = Unmapped(socket_.remote_endpoint(ignored));
    peer_ = JoinHostPort(peer.address().to_string(), peer.port());
    peer_address_ = AddressOf(peer);
    local_address_ = AddressOf(Unmapped(socket_.local_endpoint(ignored)));
    if (tls != nullptr) tls_.emplace(socket_, SSL_new(tls));
  }

  ~AsioSocket() override { on_destroyed_(); }

  // For a socket with TLS.
  void Handshake(absl::AnyInvocable<void(bool)> done) {
    tls_->async_handshake(asio::ssl::stream_base::server,
                          [done = std::move(done)](ErrorCode error) mutable { done(!error); });
  }

  void CancelTimer() { timer_.cancel(); }

  void Post(Task task) override { asio::post(strand_, std::move(task)); }
  void Dispatch(Task task) override {
    // asio::dispatch would also run it inside a callback of another socket on this thread, whose
    // caller may hold locks.
    strand_.running_in_this_thread() ? task() : Post(std::move(task));
  }
  const std::string& peer() const override { return peer_; }
  const Address& peer_address() const override { return peer_address_; }
  const Address& local_address() const override { return local_address_; }
  bool has_tls() const override { return tls_.has_value(); }

  void Read(std::span<char> buffer, IoCallback done) override {
    const asio::mutable_buffer target(buffer.data(), buffer.size());
    tls_ && !sending_ended_ ? tls_->async_read_some(target, IoHandler{std::move(done)})
                            : socket_.async_read_some(target, IoHandler{std::move(done)});
  }

  void Write(std::span<const std::string_view> pieces, IoCallback done) override {
    write_buffers_.clear();
    for (const std::string_view piece : pieces.first(std::min(pieces.size(), kMaxPieces))) {
      if (!piece.empty()) write_buffers_.emplace_back(piece.data(), piece.size());
    }
    const std::span<const asio::const_buffer> buffers(write_buffers_);
    tls_ ? tls_->async_write_some(buffers, IoHandler{std::move(done)})
         : socket_.async_write_some(buffers, IoHandler{std::move(done)});
  }

  size_t TryWrite(std::span<const std::string_view> pieces) override {
    if (tls_) return 0;
    std::array<iovec, kMaxPieces> vectors;
    const size_t count = std::min(pieces.size(), kMaxPieces);
    for (size_t i = 0; i < count; ++i) {
      vectors[i] = {const_cast<char*>(pieces[i].data()), pieces[i].size()};
    }
    const msghdr message{.msg_iov = vectors.data(), .msg_iovlen = count};
    // Errors are ignored here: the Write that follows reports them.
    return std::max<ssize_t>(
        sendmsg(socket_.native_handle(), &message, MSG_DONTWAIT | MSG_NOSIGNAL), 0);
  }

  void WatchForHangUp(Clock::duration delay, absl::AnyInvocable<void(bool)> done) override {
    if (delay > Clock::duration::zero()) {
      watch_timer_.expires_after(delay);
      watch_timer_.async_wait([this, done = std::move(done)](ErrorCode) mutable {
        WatchForHangUp({}, std::move(done));
      });
      return;
    }
    socket_.async_wait(TcpSocket::wait_read,
                       [this, done = std::move(done)](ErrorCode error) mutable {
                         if (error || !socket_.is_open()) return done(false);
                         pollfd state{.fd = socket_.native_handle(), .events = POLLRDHUP | POLLIN};
                         // No pending event means that a Read has consumed the bytes, so keep
                         // watching.
                         if (poll(&state, 1, 0) == 0) return WatchForHangUp({}, std::move(done));
                         done(state.revents != POLLIN);
                       });
  }

  void SetTimer(Clock::time_point time, Task task) override {
    if (!socket_.is_open()) return;
    timer_.expires_at(time);
    timer_.async_wait([task = std::move(task)](ErrorCode error) mutable {
      if (!error) task();
    });
  }

  void ShutDownSending() override {
    sending_ended_ = true;
    ErrorCode ignored;
    std::ignore = socket_.shutdown(TcpSocket::shutdown_send, ignored);
  }

  void Close() override {
    ErrorCode ignored;
    std::ignore = socket_.close(ignored);
    timer_.cancel();
    watch_timer_.cancel();
  }

  bool is_open() const override { return socket_.is_open(); }

 private:
  // The most buffers passed to one system call.
  static constexpr size_t kMaxPieces = 128;

  struct IoHandler {
    IoCallback done;
    void operator()(ErrorCode error, size_t size) { done(error ? 0 : size); }
  };

  // A dual-stack socket shows IPv4 addresses as ::ffff:a.b.c.d.
  static Tcp::endpoint Unmapped(const Tcp::endpoint& endpoint) {
    const asio::ip::address address = endpoint.address();
    if (!address.is_v6() || !address.to_v6().is_v4_mapped()) return endpoint;
    return {asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()), endpoint.port()};
  }

  static Address AddressOf(const Tcp::endpoint& endpoint) {
    Address address{.size = static_cast<socklen_t>(endpoint.size())};
    std::memcpy(&address.data, endpoint.data(), endpoint.size());
    return address;
  }

  // Keeps the listener's threads running while an answer is due from elsewhere. It is first, so
  // that the listener outlives the other members.
  asio::executor_work_guard<asio::io_context::executor_type> work_;
  Task on_destroyed_;
  const Strand strand_;
  TcpSocket socket_;
  std::optional<asio::ssl::stream<TcpSocket&>> tls_;
  Timer timer_;
  Timer watch_timer_;
  std::string peer_;
  Address peer_address_;
  Address local_address_;
  absl::InlinedVector<asio::const_buffer, 2> write_buffers_;
  bool sending_ended_ = false;
};

}  // namespace onnxd::net
