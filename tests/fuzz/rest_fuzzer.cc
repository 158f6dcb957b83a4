// Takes the input as the bytes of one HTTP connection, through the parser and the routes.
#include <simdjson.h>

#include <future>

#include "absl/strings/str_split.h"
#include "server/http/routes/routes.h"
#include "server/http/transport/body_stream.h"
#include "server/http/transport/request_parser.h"
#include "tests/fuzz/fuzzed_api.h"
#include "tests/fuzz/fuzzer.h"

namespace onnxd::fuzz {
namespace {

HttpResponse AwaitAnswer(Exchange& exchange) {
  // The exchange must outlive the callback, so the answer is given once that is destroyed.
  std::promise<HttpResponse> promise;
  std::future<HttpResponse> future = promise.get_future();
  std::shared_ptr<HttpResponse> answer(new HttpResponse{.status = 0},
                                       [promise = std::move(promise)](HttpResponse* given) mutable {
                                         promise.set_value(std::move(*given));
                                         delete given;
                                       });
  exchange.Finish([answer = std::move(answer)](HttpResponse given) {
    // Nothing reads a stream here, so it would pause for good.
    if (given.stream != nullptr) given.stream->Close();
    *answer = std::move(given);
  });
  return future.get();
}

void CheckAnswer(const RequestParser& parser, HttpResponse response) {
  Require(response.status >= 200 && response.status != 500, response.body);
  const auto is_encoding = [](const auto& header) { return header.first == "Content-Encoding"; };
  if (response.status >= 400 && response.content_type == "application/json" &&
      !response.body.empty() && std::ranges::none_of(response.headers, is_encoding)) {
    static simdjson::dom::parser json;
    Require(json.parse(response.body).error() == simdjson::SUCCESS, "an error is JSON");
  }
  const std::string head = parser.ResponseHead(response);
  Require(head.find("\r\n\r\n") == head.size() - 4, "a client's text cannot end the head");
  for (const std::string_view line : absl::StrSplit(head, "\r\n")) {
    Require(line.find_first_of("\r\n") == std::string_view::npos, "a header is one line");
  }
}

// The bytes arrive `piece` at a time. False once the connection would be closed.
bool ServeOne(const HttpHandler& handler, std::string_view& wire, size_t piece) {
  RequestParser parser(handler, {.peer = "127.0.0.1:5000"});
  for (size_t arrived = 0; arrived < wire.size();) {
    arrived = std::min(arrived + piece, wire.size());
    // A copy of just this size, so that reading past it is seen.
    const std::vector<char> buffer(wire.begin(), wire.begin() + arrived);
    std::string_view unread(buffer.data(), buffer.size());
    const RequestParser::Next next = parser.Feed(unread);
    wire.remove_prefix(arrived - unread.size());
    arrived = unread.size();
    if (next == RequestParser::Next::kRead || next == RequestParser::Next::kContinue) continue;
    CheckAnswer(parser, next == RequestParser::Next::kAnswer ? std::move(parser.answer())
                                                             : AwaitAnswer(*parser.exchange()));
    return parser.can_keep_alive();
  }
  return false;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const HttpHandler handler =
      RestHandler(FuzzedApi(), {.max_request_bytes = kMaxRequestBytes}, HttpRole::kRest);
  std::string_view wire = AsText(data, size);
  const size_t pieces[] = {size, size, 61, 7};
  while (ServeOne(handler, wire, pieces[size % std::size(pieces)])) {
  }
  RestoreModels();
  return 0;
}

// Any change to a body's length would leave its request unfinished, or the body cut short. So most
// changes are followed by one to the first Content-Length.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  size = LLVMFuzzerMutate(data, size, max_size);
  std::string wire(AsText(data, size));
  constexpr std::string_view kHeader = "Content-Length: ";
  const size_t header = wire.find("\n" + std::string(kHeader));
  const size_t head_end = wire.find("\r\n\r\n");
  if (seed % 8 == 0 || head_end == std::string::npos || header > head_end) return size;
  const size_t number = header + 1 + kHeader.size();
  wire.replace(number, wire.find('\r', number) - number, std::to_string(size - head_end - 4));
  if (wire.size() > max_size) return size;
  std::ranges::copy(wire, data);
  return wire.size();
}

}  // namespace onnxd::fuzz
