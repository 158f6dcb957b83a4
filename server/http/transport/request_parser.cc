#include "server/http/transport/request_parser.h"

#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"

namespace onnxd {
namespace {

namespace http = boost::beast::http;
using boost::beast::error_code;
using Text = boost::beast::string_view;

// A refused body up to this size is read and dropped, so that the connection can go on.
constexpr int64_t kMaxDroppedBytes = 1 << 20;
// Limited because each header takes far more memory than its text.
constexpr size_t kMaxHeaders = 500;

}  // namespace

class RequestParser::Parser final : public http::basic_parser<true> {
 public:
  Parser(const HttpHandler& handler, HttpRequest origin)
      : handler_(handler), request_(std::move(origin)) {
    header_limit(kMaxHeadBytes);
    body_limit(uint64_t{1} << 62);
  }

  Next Feed(std::string_view& bytes) {
    while (!is_done()) {
      if (bytes.empty()) return Next::kRead;
      const bool had_head = is_header_done();
      error_code error;
      bytes.remove_prefix(put(boost::asio::buffer(bytes.data(), bytes.size()), error));
      if (error == http::error::need_more) {
        // Only a line can be waiting for its end: a header, a chunk's size or a trailer.
        if (bytes.size() < kMaxHeadBytes) return Next::kRead;
        error = http::error::header_limit;
      }
      if (error) return Malformed(error);
      if (!had_head && is_header_done()) {
        const bool expects = absl::EqualsIgnoreCase(request_.Header("Expect"), "100-continue");
        Admit(expects);
        if (exchange != nullptr && expects && !is_done() && bytes.empty()) return Next::kContinue;
      }
      if (answer && !dropping_) return Next::kAnswer;
    }
    return answer ? Next::kAnswer : Next::kFinish;
  }

  std::unique_ptr<Exchange> exchange;
  Refusal answer;
  bool is_head = false;
  bool is_http_1_0 = false;

 private:
  void Admit(bool expects) {
    if (!chunked()) request_.content_length = content_length().value_or(0);
    const std::optional<int64_t> length = request_.content_length;
    dropping_ = !expects && length && *length <= kMaxDroppedBytes;
    if (!chunked() && !request_.Header("Transfer-Encoding").empty()) {
      answer = ErrorResponse(Invalid("malformed HTTP: Transfer-Encoding must be chunked"));
      answer->close = true;
      return;
    }
    Admission admission = handler_(std::move(request_));
    if (auto* response = std::get_if<HttpResponse>(&admission)) {
      answer = std::move(*response);
    } else {
      exchange = std::get<std::unique_ptr<Exchange>>(std::move(admission));
    }
  }

  Next Malformed(const error_code& error) {
    const bool too_long = error == http::error::header_limit;
    answer = too_long ? ErrorResponse(Invalid("the HTTP headers are over %d bytes or %d lines",
                                              kMaxHeadBytes, kMaxHeaders),
                                      431)
                      : ErrorResponse(Invalid("malformed HTTP/1.1: %s", error.message()));
    answer->close = true;
    exchange.reset();
    return Next::kAnswer;
  }

  size_t Take(Text piece) {
    if (exchange == nullptr) return piece.size();
    answer = exchange->Append({piece.data(), piece.size()});
    if (answer) exchange.reset();
    return piece.size();
  }

  void on_request_impl(http::verb verb, Text method, Text target, int version,
                       error_code&) override {
    is_head = verb == http::verb::head;
    is_http_1_0 = version < 11;
    request_.method = is_head ? "GET" : std::string(method);
    request_.target = target;
  }
  void on_field_impl(http::field, Text name, Text value, error_code& error) override {
    if (request_.headers.size() == kMaxHeaders) error = http::error::header_limit;
    request_.headers.emplace_back(name, value);
  }
  size_t on_body_impl(Text body, error_code&) override { return Take(body); }
  size_t on_chunk_body_impl(uint64_t, Text body, error_code&) override { return Take(body); }

  void on_response_impl(int, Text, int, error_code&) override {}
  void on_trailer_field_impl(http::field, Text, Text, error_code&) override {}
  void on_header_impl(error_code&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, error_code&) override {}
  void on_chunk_header_impl(uint64_t, Text, error_code&) override {}
  void on_finish_impl(error_code&) override {}

  const HttpHandler& handler_;
  HttpRequest request_;
  bool dropping_ = false;
};

RequestParser::RequestParser(const HttpHandler& handler, HttpRequest origin)
    : parser_(std::make_unique<Parser>(handler, std::move(origin))) {}

RequestParser::~RequestParser() = default;

RequestParser::Next RequestParser::Feed(std::string_view& bytes) { return parser_->Feed(bytes); }
bool RequestParser::head_is_whole() const { return parser_->is_header_done(); }
bool RequestParser::is_whole() const { return parser_->is_done(); }
bool RequestParser::takes_chunks() const { return !parser_->is_http_1_0; }
bool RequestParser::can_keep_alive() const { return is_whole() && parser_->keep_alive(); }
Exchange* RequestParser::exchange() { return parser_->exchange.get(); }
void RequestParser::FreeExchange() { parser_->exchange.reset(); }
HttpResponse& RequestParser::answer() { return *parser_->answer; }

std::string RequestParser::ResponseHead(HttpResponse& response) const {
  const Text reason = http::obsolete_reason(http::int_to_status(response.status));
  const std::string framing = response.stream == nullptr
                                  ? absl::StrCat("\r\nContent-Length: ", response.body.size())
                              : takes_chunks() ? "\r\nTransfer-Encoding: chunked"
                                               : "";
  std::string head = absl::StrCat("HTTP/1.1 ", response.status, " ", std::string_view(reason),
                                  "\r\nContent-Type: ", response.content_type, framing,
                                  "\r\nX-Content-Type-Options: nosniff\r\n",
                                  response.close         ? "Connection: close\r\n"
                                  : parser_->is_http_1_0 ? "Connection: keep-alive\r\n"
                                                         : "");
  for (const auto& [name, value] : response.headers) {
    absl::StrAppend(&head, name, ": ", value, "\r\n");
  }
  if (parser_->is_head) response.body.clear();
  return head += "\r\n";
}

}  // namespace onnxd
