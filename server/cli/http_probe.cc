#include "server/cli/http_probe.h"

#include <openssl/bio.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <array>
#include <memory>
#include <string_view>

namespace onnxd {

absl::StatusOr<bool> ProbeHttp(const std::string& address, bool tls, std::chrono::seconds timeout) {
  absl::Status no_answer = absl::UnavailableError("no answer from " + address);
  std::unique_ptr<BIO, decltype(&BIO_free_all)> stream(BIO_new_connect(address.c_str()),
                                                       BIO_free_all);
  if (!stream || BIO_do_connect(stream.get()) <= 0) return no_answer;
  const timeval limit = {.tv_sec = timeout.count()};
  setsockopt(BIO_get_fd(stream.get(), nullptr), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  if (tls) {
    const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(
        SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
    stream.reset(BIO_push(BIO_new_ssl(context.get(), 1), stream.release()));
  }
  BIO_puts(stream.get(),
           "GET /v2/health/ready HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
  std::array<char, 16> start = {};
  BIO_read(stream.get(), start.data(), start.size() - 1);
  const std::string_view status_line = start.data();
  if (!status_line.starts_with("HTTP/1.1 ")) return no_answer;
  return status_line.starts_with("HTTP/1.1 200");
}

}  // namespace onnxd
