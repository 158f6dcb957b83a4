#include "server/http/transport/recorded_calls.h"

#include <atomic>

#include "absl/strings/str_cat.h"
#include "server/http/transport/body_stream.h"
#include "server/metrics/call_record.h"

namespace onnxd {
namespace {

using RecordPtr = std::shared_ptr<CallRecord>;

// nginx's status for a client that has gone.
constexpr std::string_view kClientGone = "499";
constexpr std::string_view kClientGoneError = "the connection closed before the answer";

void Record(const RecordPtr& record, HttpResponse& response) {
  response.headers.emplace_back("X-Request-Id", record->RequestIdHeader());
  const std::string status = absl::StrCat(response.status);
  if (response.stream == nullptr) {
    record->AddBytes(0, std::ssize(response.body));
    return record->End(status, response.error.message());
  }
  response.stream->OnClose([record, status](int64_t taken_bytes, bool is_whole) {
    record->AddBytes(0, taken_bytes);
    is_whole ? record->End(status, "") : record->End(kClientGone, kClientGoneError);
  });
}

class RecordedExchange final : public Exchange {
 public:
  RecordedExchange(RecordPtr record, std::unique_ptr<Exchange> next)
      : record_(std::move(record)), next_(std::move(next)) {}

  ~RecordedExchange() override {
    if (!finished_) record_->End(kClientGone, kClientGoneError);
  }

  Refusal Append(std::string_view piece) override {
    record_->AddBytes(std::ssize(piece), 0);
    Refusal refusal = next_->Append(piece);
    if (refusal) Record(record_, *refusal);
    return refusal;
  }

  bool AppendMayBlock() const override { return next_->AppendMayBlock(); }
  int64_t WorkingBytes(bool complete) const override { return next_->WorkingBytes(complete); }
  int64_t BufferedBytes() const override { return next_->BufferedBytes(); }

  void Finish(Respond respond) override {
    finished_ = true;
    next_->Finish([this, respond = std::move(respond)](HttpResponse response) {
      if (cancelled_) record_->End(kClientGone, kClientGoneError);
      Record(record_, response);
      respond(std::move(response));
    });
  }

  void Cancel() override {
    cancelled_ = true;
    next_->Cancel();
  }

 private:
  const RecordPtr record_;
  const std::unique_ptr<Exchange> next_;
  bool finished_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace

HttpHandler WithCallRecords(CallObserver& observer, HttpHandler handler) {
  return [&observer, handler = std::move(handler)](HttpRequest request) -> Admission {
    // The query is left out, since it may hold secrets.
    const std::string_view path =
        std::string_view(request.target).substr(0, request.target.find('?'));
    const auto record = std::make_shared<CallRecord>(
        observer, CallRecord::Start{.peer = request.peer,
                                    .route = absl::StrCat(request.method, " ", path),
                                    .request_id = request.Header("X-Request-Id"),
                                    .traceparent = request.Header("traceparent"),
                                    .tracestate = request.Header("tracestate")});
    request.record = record;
    Admission admission = handler(std::move(request));
    if (auto* exchange = std::get_if<std::unique_ptr<Exchange>>(&admission)) {
      return std::make_unique<RecordedExchange>(record, std::move(*exchange));
    }
    Record(record, std::get<HttpResponse>(admission));
    return admission;
  };
}

}  // namespace onnxd
