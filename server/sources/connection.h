// A blocking connection to another machine. The process must ignore SIGPIPE.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/sources/url.h"

struct bio_st;

namespace onnxd {

// A failure that may pass is UNAVAILABLE.
class Connection {
 public:
  // `timeout` bounds connecting, and each later wait for the peer.
  static absl::StatusOr<Connection> Open(const Url& peer, std::chrono::seconds timeout);

  // Has the SOCKS5 proxy at the other end resolve `target` and connect to it.
  absl::Status StartSocks(const Url& proxy, const Url& target);
  // Verifies the peer's certificate for `host`. One TLS session may run inside another. The
  // authorities are those of FindAuthorities, unless a file of them is given.
  absl::Status StartTls(const std::string& host, const std::string& authorities_file = "");

  absl::Status Write(std::string_view bytes);
  // Gives the number of bytes read, which is 0 at the end.
  absl::StatusOr<size_t> Read(std::span<char> buffer);

 private:
  Connection(bio_st* stream, std::string peer);

  absl::StatusOr<std::string> ReadExactly(size_t size);
  // Whether the last call failed only because a signal came.
  bool WasInterrupted() const;
  absl::Status Failure() const;

  std::unique_ptr<bio_st, void (*)(bio_st*)> stream_;
  std::string peer_;
};

}  // namespace onnxd
