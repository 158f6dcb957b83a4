#include "server/sources/connection.h"

#include <fcntl.h>
#include <netdb.h>
#include <openssl/bio.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/sources/network_settings.h"

namespace onnxd {
namespace {

using std::chrono::milliseconds;

// Waits for one of the attempts to connect, and takes it out of the list. Gives -1 if none did.
int AwaitFirst(std::vector<pollfd>& attempts, milliseconds patience, int& error) {
  while (!attempts.empty()) {
    if (TEMP_FAILURE_RETRY(poll(attempts.data(), attempts.size(), patience.count())) <= 0) {
      error = ETIMEDOUT;
      break;
    }
    const auto ended =
        std::ranges::find_if(attempts, [](const pollfd& each) { return each.revents != 0; });
    const int fd = ended->fd;
    attempts.erase(ended);
    socklen_t size = sizeof error;
    if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size) == 0 && error == 0) return fd;
    close(fd);
  }
  return -1;
}

// Starts on a further address every 250 ms, so that a dead IPv6 route costs little (RFC 8305).
absl::StatusOr<int> ConnectSocket(const Url& peer, milliseconds timeout) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int code = getaddrinfo(peer.host.c_str(), absl::StrCat(peer.port).c_str(), &wanted, &first);
  if (code != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot resolve ", peer.host, ": ", gai_strerror(code)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(first, freeaddrinfo);
  std::vector<pollfd> attempts;
  int connected = -1;
  int error = 0;
  for (const addrinfo* each = first; each != nullptr && connected < 0; each = each->ai_next) {
    const int fd = socket(each->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && (connect(fd, each->ai_addr, each->ai_addrlen) == 0 || errno == EINPROGRESS)) {
      attempts.push_back({.fd = fd, .events = POLLOUT});
    } else {
      error = errno;
      if (fd >= 0) close(fd);
    }
    connected = AwaitFirst(attempts, each->ai_next != nullptr ? milliseconds(250) : timeout, error);
  }
  for (const pollfd& attempt : attempts) close(attempt.fd);
  if (connected >= 0) return connected;
  return absl::UnavailableError(absl::StrCat("cannot connect to ", peer.HostAndPort(), ": ",
                                             std::generic_category().message(error)));
}

absl::StatusOr<SSL_CTX*> NewTlsContext(const Authorities& authorities) {
  std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context(SSL_CTX_new(TLS_client_method()),
                                                       SSL_CTX_free);
  if (context == nullptr) return absl::InternalError("cannot set up TLS");
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  // HTTP's framing and the files' hashes show a cut, and many servers close without an alert.
  SSL_CTX_set_options(context.get(), SSL_OP_IGNORE_UNEXPECTED_EOF);
  const auto& [file, folder] = authorities;
  if (file.empty() && folder.empty()) SSL_CTX_set_default_verify_paths(context.get());
  if (!folder.empty()) SSL_CTX_load_verify_dir(context.get(), folder.c_str());
  if (!file.empty() && SSL_CTX_load_verify_file(context.get(), file.c_str()) != 1) {
    return Invalid("cannot read certificate authorities, in PEM form, from %s", Quoted(file));
  }
  return context.release();
}

// Contexts live as long as the process, since reading the authorities is slow.
absl::StatusOr<SSL_CTX*> TlsContext(const std::string& authorities_file) {
  static absl::Mutex mutex(absl::kConstInit);
  static auto& contexts = *new std::map<std::string, SSL_CTX*>;
  const absl::MutexLock lock(mutex);
  SSL_CTX*& context = contexts[authorities_file];
  if (context == nullptr) {
    ASSIGN_OR_RETURN(context,
                     NewTlsContext(authorities_file.empty() ? FindAuthorities()
                                                            : Authorities{authorities_file}));
  }
  return context;
}

// A string of up to 255 bytes, after its length.
std::string SocksString(std::string_view text) {
  text = text.substr(0, 255);
  return static_cast<char>(text.size()) + std::string(text);
}

}  // namespace

Connection::Connection(bio_st* stream, std::string peer)
    : stream_(stream, BIO_free_all), peer_(std::move(peer)) {}

absl::StatusOr<Connection> Connection::Open(const Url& peer, std::chrono::seconds timeout) {
  ASSIGN_OR_RETURN(const int fd, ConnectSocket(peer, timeout));
  fcntl(fd, F_SETFL, 0);
  const timeval limit = {.tv_sec = timeout.count()};
  setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  return Connection(BIO_new_socket(fd, BIO_CLOSE), peer.HostAndPort());
}

absl::Status Connection::StartSocks(const Url& proxy, const Url& target) {
  // RFC 1928, and RFC 1929 for the password.
  RETURN_IF_ERROR(Write({"\5\2\0\2", 4}));
  ASSIGN_OR_RETURN(std::string reply, ReadExactly(2));
  if (reply == "\5\2") {
    RETURN_IF_ERROR(Write("\1" + SocksString(proxy.user) + SocksString(proxy.password)));
    ASSIGN_OR_RETURN(reply, ReadExactly(2));
  }
  if (reply[1] != 0) return Invalid("the SOCKS proxy %s refused the login", peer_);
  const std::string port = {static_cast<char>(target.port >> 8), static_cast<char>(target.port)};
  RETURN_IF_ERROR(Write(std::string("\5\1\0\3", 4) + SocksString(target.host) + port));
  ASSIGN_OR_RETURN(reply, ReadExactly(5));
  if (reply[1] != 0) {
    return absl::UnavailableError(absl::StrFormat("the SOCKS proxy %s cannot reach %s (code %d)",
                                                  peer_, target.HostAndPort(), reply[1]));
  }
  // The proxy's own address and port follow. The first byte of them has been read.
  const size_t rest = reply[3] == 1 ? 3 : reply[3] == 4 ? 15 : static_cast<uint8_t>(reply[4]);
  return ReadExactly(rest + 2).status();
}

absl::Status Connection::StartTls(const std::string& host, const std::string& authorities_file) {
  ASSIGN_OR_RETURN(SSL_CTX* const context, TlsContext(authorities_file));
  BIO* layer = BIO_new_ssl(context, /*client=*/1);
  if (layer == nullptr) return absl::InternalError("cannot set up TLS");
  stream_.reset(BIO_push(layer, stream_.release()));
  SSL* tls = nullptr;
  BIO_get_ssl(layer, &tls);
  X509_VERIFY_PARAM* expected = SSL_get0_param(tls);
  if (X509_VERIFY_PARAM_set1_ip_asc(expected, host.c_str()) != 1 &&
      (X509_VERIFY_PARAM_set1_host(expected, host.data(), host.size()) != 1 ||
       SSL_set_tlsext_host_name(tls, host.c_str()) != 1)) {
    return Invalid("%s is not a host name that TLS takes", Quoted(host));
  }
  ERR_clear_error();
  do {
    errno = 0;
    if (BIO_do_handshake(layer) == 1) return absl::OkStatus();
  } while (WasInterrupted());
  const auto verdict = SSL_get_verify_result(tls);
  if (verdict == X509_V_OK) return Failure();
  return absl::FailedPreconditionError(absl::StrCat(
      "the certificate of ", host, " is not trusted: ", X509_verify_cert_error_string(verdict),
      ". CURL_CA_BUNDLE or SSL_CERT_FILE can name a file of other authorities"));
}

absl::Status Connection::Write(std::string_view bytes) {
  while (!bytes.empty()) {
    errno = 0;
    const int written = BIO_write(stream_.get(), bytes.data(), static_cast<int>(bytes.size()));
    if (written <= 0 && !WasInterrupted()) return Failure();
    bytes.remove_prefix(std::max(written, 0));
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> Connection::Read(std::span<char> buffer) {
  do {
    errno = 0;
    const int size = BIO_read(stream_.get(), buffer.data(), static_cast<int>(buffer.size()));
    if (size >= 0) return size;
  } while (WasInterrupted());
  return Failure();
}

absl::StatusOr<std::string> Connection::ReadExactly(size_t size) {
  std::string bytes(size, '\0');
  for (size_t done = 0; done < size;) {
    ASSIGN_OR_RETURN(const size_t more, Read(std::span(bytes).subspan(done)));
    if (more == 0) return Failure();
    done += more;
  }
  return bytes;
}

bool Connection::WasInterrupted() const {
  return errno == EINTR && BIO_should_retry(stream_.get());
}

absl::Status Connection::Failure() const {
  std::string reason = errno == 0        ? "it was closed"
                       : errno == EAGAIN ? "it timed out"
                                         : std::generic_category().message(errno);
  if (const char* tls_reason = ERR_reason_error_string(ERR_peek_error())) {
    reason = absl::StrCat("TLS: ", tls_reason);
  }
  ERR_clear_error();
  return absl::UnavailableError(absl::StrCat("the connection to ", peer_, " failed: ", reason));
}

}  // namespace onnxd
