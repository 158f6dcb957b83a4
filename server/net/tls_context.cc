#include "server/net/tls_context.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <spdlog/spdlog.h>

#include "absl/hash/hash.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/files.h"

namespace onnxd::net {
namespace {

constexpr auto kCheckInterval = std::chrono::seconds(1);

size_t FingerprintOf(const TlsOptions& options) {
  const auto content = [](const std::string& path) { return ReadTextFile(path).value_or(""); };
  return absl::HashOf(content(options.certificate_file), content(options.key_file),
                      content(options.client_ca_file));
}

absl::Status Unusable(std::string_view role, const std::string& path) {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return Invalid("cannot use %s as the TLS %s: %s", Quoted(path), role,
                 reason == nullptr ? "it cannot be read" : reason);
}

// gRPC clients require the server to choose HTTP/2 through ALPN.
int SelectHttp2(SSL* /*ssl*/, const unsigned char** chosen, unsigned char* chosen_size,
                const unsigned char* offered, unsigned offered_size, void* /*argument*/) {
  static constexpr unsigned char kHttp2[] = {2, 'h', '2'};
  const int result = SSL_select_next_proto(const_cast<unsigned char**>(chosen), chosen_size, kHttp2,
                                           sizeof(kHttp2), offered, offered_size);
  return result == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_NOACK;
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> Build(const TlsOptions& options, bool for_grpc) {
  std::shared_ptr<SSL_CTX> owner(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* context = owner.get();
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  if (for_grpc) SSL_CTX_set_alpn_select_cb(context, SelectHttp2, nullptr);
  // A resumed session would skip the check against a list of authorities that has since changed.
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  // An encrypted key is an error, not a password prompt on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_use_certificate_chain_file(context, options.certificate_file.c_str()) != 1) {
    return Unusable("certificate", options.certificate_file);
  }
  if (SSL_CTX_use_PrivateKey_file(context, options.key_file.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    return Unusable("key", options.key_file);
  }
  if (options.client_ca_file.empty()) return owner;
  if (SSL_CTX_load_verify_locations(context, options.client_ca_file.c_str(), nullptr) != 1) {
    return Unusable("client authority", options.client_ca_file);
  }
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return owner;
}

}  // namespace

absl::StatusOr<TlsContext> TlsContext::Create(const TlsOptions& options, bool for_grpc) {
  TlsContext tls;
  tls.options_ = options;
  tls.for_grpc_ = for_grpc;
  tls.fingerprint_ = FingerprintOf(options);
  ASSIGN_OR_RETURN(tls.context_, Build(options, for_grpc));
  return tls;
}

SSL_CTX* TlsContext::Current() {
  const auto now = std::chrono::steady_clock::now();
  if (now - checked_ < kCheckInterval) return context_.get();
  checked_ = now;
  const size_t fingerprint = FingerprintOf(options_);
  if (std::exchange(fingerprint_, fingerprint) == fingerprint) return context_.get();
  absl::StatusOr<std::shared_ptr<SSL_CTX>> next = Build(options_, for_grpc_);
  const std::string_view protocol = for_grpc_ ? "gRPC" : "HTTP";
  if (next.ok()) {
    context_ = *std::move(next);
    spdlog::info("{} uses the changed TLS files", protocol);
  } else {
    spdlog::warn("{} keeps its previous TLS files: {}", protocol, next.status().message());
  }
  return context_.get();
}

}  // namespace onnxd::net
