// HTTP as the routes see it, without sockets.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "engine/base/memory.h"

namespace onnxd {

class BodyStream;
class CallRecord;

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

// A request's method, target and headers, without the body.
struct HttpRequest {
  std::string method;
  // Still percent-encoded, and with its query.
  std::string target;
  HttpHeaders headers;
  // nullopt for a body with chunked transfer encoding.
  std::optional<int64_t> content_length;
  // "127.0.0.1:5000" or "[::1]:5000".
  std::string peer;
  bool tls = false;
  // Null unless the server has an access log or exports spans.
  std::shared_ptr<CallRecord> record;

  // Looks up a header, ignoring case. Empty if absent.
  std::string_view Header(std::string_view name) const;
};

struct HttpResponse {
  int status = 200;
  std::string_view content_type = "application/json";
  HttpHeaders headers;
  std::string body;
  // Counts a large body against the budget until it has been sent.
  Reservation memory;
  // Asks the client to take its next request to a new connection.
  bool close = false;
  // What the body reports, if it is from ErrorResponse.
  absl::Status error;
  // If set, it takes the place of `body`, and is never compressed.
  std::shared_ptr<BodyStream> stream;
};

// {"error": message}. If `http_status` is 0, it is derived from the code of `status`.
HttpResponse ErrorResponse(const absl::Status& status, int http_status = 0);

// If set, the response that rejects the request; the rest of the body is not wanted.
using Refusal = std::optional<HttpResponse>;
// May be called from any thread, once.
using Respond = std::function<void(HttpResponse)>;

// A request whose headers were accepted. It lives until Respond is destroyed, and may be destroyed
// at any time before Finish.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual Refusal Append(std::string_view piece) = 0;
  // Whether Append may take long, and so must be kept off the network's threads.
  virtual bool AppendMayBlock() const { return false; }
  // An estimate of the memory that the request will need. 0 until enough of the body has arrived to
  // show that it is large. Once the body is `complete`, its size need not be guessed.
  virtual int64_t WorkingBytes(bool /*complete*/) const { return 0; }
  // How much of the body is held in memory, once decompressed.
  virtual int64_t BufferedBytes() const { return 0; }
  // Called when the whole body has arrived.
  virtual void Finish(Respond respond) = 0;
  // Called when the client disconnects, at any time between Finish and the end of a streamed
  // response. Respond must still be called.
  virtual void Cancel() {}
};

// Either an immediate response, or the Exchange that receives the body.
using Admission = std::variant<HttpResponse, std::unique_ptr<Exchange>>;
using HttpHandler = std::function<Admission(HttpRequest)>;

}  // namespace onnxd
