#include "server/sources/http_get.h"

#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <optional>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "server/sources/connection.h"
#include "server/sources/network_settings.h"

namespace onnxd {
namespace {

namespace http = boost::beast::http;

constexpr int kMaxRedirects = 10;
constexpr int kMaxInterimReplies = 10;
constexpr uint32_t kMaxHeaderBytes = 64 << 10;
constexpr size_t kPieceBytes = 256 << 10;

class Reply final : public HttpReply {
 public:
  Reply(Url url, Connection connection)
      : url_(std::move(url)), connection_(std::move(connection)) {}

  Connection& connection() { return connection_; }

  // Sends a request, and reads the headers of its reply.
  absl::Status Ask(std::string_view request) {
    RETURN_IF_ERROR(connection_.Write(request));
    int interim = 0;
    do {
      parser_.emplace();
      parser_->header_limit(kMaxHeaderBytes);
      parser_->body_limit(boost::none);
      while (!parser_->is_header_done()) RETURN_IF_ERROR(Parse());
    } while (status() / 100 == 1 && ++interim < kMaxInterimReplies);
    return absl::OkStatus();
  }

  const Url& url() const override { return url_; }
  int status() const override { return static_cast<int>(parser_->get().result_int()); }

  std::string Header(std::string_view name) const override {
    std::string joined;
    for (auto [field, end] = parser_->get().equal_range(name); field != end; ++field) {
      absl::StrAppend(&joined, joined.empty() ? "" : ", ", std::string_view(field->value()));
    }
    return joined;
  }

  absl::Status ReadBody(absl::FunctionRef<absl::Status(std::string_view)> consume) override {
    std::string piece(kPieceBytes, '\0');
    http::buffer_body::value_type& body = parser_->get().body();
    while (!parser_->is_done()) {
      body.data = piece.data();
      body.size = piece.size();
      RETURN_IF_ERROR(Parse());
      RETURN_IF_ERROR(consume(std::string_view(piece).substr(0, piece.size() - body.size)));
    }
    return absl::OkStatus();
  }

 private:
  // Gives the parser what has arrived, and waits for more if that was not enough.
  absl::Status Parse() {
    boost::beast::error_code error = http::error::need_more;
    if (!unparsed_.empty()) {
      unparsed_.erase(0, parser_->put(boost::asio::buffer(unparsed_), error));
    }
    if (!error || error == http::error::need_buffer) return absl::OkStatus();
    if (error != http::error::need_more || unparsed_.size() > 2 * kPieceBytes) {
      return absl::FailedPreconditionError(
          absl::StrCat("the reply of ", url_.Origin(), " is not HTTP: ", error.message()));
    }
    ASSIGN_OR_RETURN(const size_t size, connection_.Read(arrived_));
    unparsed_.append(arrived_, 0, size);
    if (size > 0) return absl::OkStatus();
    if (parser_->is_header_done()) parser_->put_eof(error);
    if (!error) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("the reply of ", url_.Origin(), " was cut off"));
  }

  Url url_;
  Connection connection_;
  std::optional<http::response_parser<http::buffer_body>> parser_;
  std::string arrived_ = std::string(kPieceBytes, '\0');
  std::string unparsed_;
};

std::string ProxyLogin(const Url& proxy) {
  if (proxy.user.empty()) return "";
  return absl::StrCat("Proxy-Authorization: Basic ",
                      absl::Base64Escape(proxy.user + ":" + proxy.password), "\r\n");
}

absl::Status ProxyRefusal(const Url& proxy, const Reply& reply) {
  return {reply.status() >= 500 ? absl::StatusCode::kUnavailable
                                : absl::StatusCode::kFailedPrecondition,
          absl::StrCat("the proxy ", proxy.HostAndPort(), " answered ", reply.status(), " for ",
                       reply.url().Origin(),
                       reply.status() == 407 ? "; put USER:PASSWORD@ in its URL" : "")};
}

// Makes the connection to the proxy one to the reply's host.
absl::Status OpenTunnel(const Url& proxy, Reply& reply) {
  if (proxy.scheme.starts_with("socks")) return reply.connection().StartSocks(proxy, reply.url());
  const std::string address = reply.url().HostAndPort();
  RETURN_IF_ERROR(reply.Ask(absl::StrCat("CONNECT ", address, " HTTP/1.1\r\nHost: ", address,
                                         "\r\n", ProxyLogin(proxy), "\r\n")));
  return reply.status() / 100 == 2 ? absl::OkStatus() : ProxyRefusal(proxy, reply);
}

struct Request {
  std::string_view method;
  std::string headers;
  std::string_view body;
};

absl::StatusOr<std::unique_ptr<HttpReply>> Send(const Url& url, const std::optional<Url>& proxy,
                                                const Request& what, const GetOptions& options) {
  absl::StatusOr<Connection> connection = Connection::Open(proxy.value_or(url), options.timeout);
  if (!connection.ok()) return proxy ? At("the proxy", connection.status()) : connection.status();
  auto reply = std::make_unique<Reply>(url, *std::move(connection));
  if (proxy && proxy->scheme == "https") RETURN_IF_ERROR(reply->connection().StartTls(proxy->host));
  const bool forwarded = proxy && proxy->scheme.starts_with("http") && url.scheme == "http";
  if (proxy && !forwarded) RETURN_IF_ERROR(OpenTunnel(*proxy, *reply));
  if (url.scheme == "https") {
    RETURN_IF_ERROR(reply->connection().StartTls(url.host, options.authorities_file));
  }

  std::string request = absl::StrCat(
      what.method, " ", forwarded ? url.Origin() : "", url.target,
      " HTTP/1.1\r\nHost: ", url.Authority(),
      "\r\nUser-Agent: onnxd\r\nAccept: */*\r\nAccept-Encoding: identity\r\nConnection: close\r\n",
      forwarded ? ProxyLogin(*proxy) : "", what.headers);
  if (!options.token.empty() && url.Origin() == options.token_origin) {
    absl::StrAppend(&request, "Authorization: Bearer ", options.token, "\r\n");
  }
  RETURN_IF_ERROR(reply->Ask(absl::StrCat(request, "\r\n", what.body)));
  if (forwarded && reply->status() == 407) return ProxyRefusal(*proxy, *reply);
  return reply;
}

bool IsRedirect(int status) {
  return (status >= 301 && status <= 303) || status == 307 || status == 308;
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpReply>> HttpGet(Url url, int64_t offset,
                                                   const GetOptions& options) {
  const Request request{"GET", offset > 0 ? absl::StrCat("Range: bytes=", offset, "-\r\n") : ""};
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    ASSIGN_OR_RETURN(const std::optional<Url> proxy, ProxyFor(url));
    ASSIGN_OR_RETURN(std::unique_ptr<HttpReply> reply, Send(url, proxy, request, options));
    const std::string location = reply->Header("Location");
    if (!IsRedirect(reply->status()) || location.empty()) return reply;
    ASSIGN_OR_RETURN(url, NextUrl(url, location));
  }
  return absl::FailedPreconditionError(
      absl::StrCat("there were more than ", kMaxRedirects, " redirects"));
}

absl::StatusOr<std::unique_ptr<HttpReply>> HttpPost(const Url& url, std::string_view headers,
                                                    std::string_view body,
                                                    const GetOptions& options) {
  std::optional<Url> proxy;
  if (url.host != "localhost" && url.host != "127.0.0.1" && url.host != "::1") {
    ASSIGN_OR_RETURN(proxy, ProxyFor(url));
  }
  return Send(url, proxy,
              {"POST", absl::StrCat(headers, "Content-Length: ", body.size(), "\r\n"), body},
              options);
}

absl::StatusOr<Url> NextUrl(const Url& from, std::string_view reference) {
  absl::StatusOr<Url> to = from.Resolve(reference);
  if (to.ok() && (to->scheme == "https" || to->scheme == from.scheme)) return to;
  return absl::FailedPreconditionError(
      to.ok() ? absl::StrCat(from.Origin(), " points to ", to->Origin(), ", which is not HTTPS")
              : absl::StrCat(from.Origin(), " points to a malformed URL"));
}

}  // namespace onnxd
