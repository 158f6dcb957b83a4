#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "server/http/transport/message.h"

namespace onnxd {

// Turns the bytes of one HTTP/1.1 request into calls of a handler and of its Exchange.
class RequestParser {
 public:
  // The size limit of the request line and headers together.
  static constexpr size_t kMaxHeadBytes = 32 << 10;

  enum class Next : uint8_t {
    kRead,      // Call Feed with the unconsumed bytes and more.
    kContinue,  // Send "100 Continue", then as kRead.
    kFinish,    // The body is whole; call Exchange::Finish.
    kAnswer,    // Send answer().
  };

  // `origin` has the peer and the tls flag filled in.
  RequestParser(const HttpHandler& handler, HttpRequest origin);
  ~RequestParser();

  // Consumes what it can from the front of `bytes`. Bytes after the end of the request are left
  // there.
  Next Feed(std::string_view& bytes);

  bool head_is_whole() const;
  // False if the client asked to close, or if the request was not read to its end.
  bool can_keep_alive() const;
  bool is_whole() const;
  // False for HTTP/1.0, where a streamed response ends with its connection.
  bool takes_chunks() const;
  // Null until the head has been accepted, and after a refusal.
  Exchange* exchange();
  // Destroys the Exchange. Call it once the request has been answered.
  void FreeExchange();
  HttpResponse& answer();

  // The status line and headers that go before the body, which is emptied for a HEAD request.
  std::string ResponseHead(HttpResponse& response) const;

 private:
  class Parser;

  std::unique_ptr<Parser> parser_;
};

}  // namespace onnxd
