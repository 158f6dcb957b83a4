#include "server/http/routes/call.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "engine/base/memory.h"
#include "server/api/transfer_gate.h"
#include "server/api/worker_pool.h"
#include "server/common/json_reader.h"
#include "server/http/transport/compression.h"

namespace onnxd {
namespace {

HttpResponse TooLarge(const Call& call, int64_t max_bytes) {
  const absl::Status status = absl::ResourceExhaustedError(absl::StrFormat(
      "the request is larger than the %d bytes that --max-request-bytes allows", max_bytes));
  return InForm(call.error_form, ErrorResponse(status, 413));
}

class BufferedExchange final : public Exchange {
 public:
  BufferedExchange(Call call, int64_t max_bytes, CallHandler handler)
      : state_(std::make_shared<State>(std::move(call))),
        max_bytes_(max_bytes),
        handler_(handler) {}

  Refusal Append(std::string_view piece) override {
    const int64_t needed = size_ + std::ssize(piece);
    if (needed > max_bytes_) return TooLarge(state_->call, max_bytes_);
    if (needed + kPadding > state_->body.size()) {
      absl::StatusOr<Buffer> larger = Buffer::Allocate(CapacityFor(needed) + kPadding);
      if (!larger.ok()) return InForm(state_->call.error_form, ErrorResponse(larger.status()));
      std::copy_n(state_->body.data<char>(), size_, larger->data<char>());
      state_->body = *std::move(larger);
    }
    std::ranges::copy(piece, state_->body.data<char>() + size_);
    size_ = needed;
    return std::nullopt;
  }

  void Finish(Respond respond) override {
    if (size_ > 0) std::fill_n(state_->body.data<char>() + size_, kPadding, ' ');
    Call& call = state_->call;
    call.body = {state_->body.data<char>(), static_cast<size_t>(size_)};
    call.cancelled = &state_->cancelled;
    auto run = [handler = handler_, state = state_, respond = std::move(respond)] {
      if (state->cancelled)
        return respond(ErrorResponse(absl::CancelledError("the client has gone")));
      handler(state->call, [state, respond](HttpResponse response) {
        if (response.status == 200) {
          Compress(state->call.request.Header("Accept-Encoding"), response);
        } else {
          response = InForm(state->call.error_form, std::move(response));
        }
        // Clients that reconnect are sent to a replica that is not draining.
        response.close = !state->call.api.Ready();
        respond(std::move(response));
      });
    };
    // Parsing a body of either size takes about a millisecond.
    constexpr int64_t kSlowJsonBytes = 128 << 10;
    constexpr int64_t kSlowBinaryBytes = 1 << 20;
    if (JsonBytes(size_) <= kSlowJsonBytes && size_ <= kSlowBinaryBytes) return run();
    call.api.codec_threads().Run(std::move(run));
  }

  int64_t BufferedBytes() const override { return size_; }

  int64_t WorkingBytes(bool complete) const override {
    if (size_ <= TransferGate::kLargeBytes) return 0;
    const HttpRequest& request = state_->call.request;
    int64_t expected = request.content_length.value_or(max_bytes_ / 8);
    if (!request.Header("Content-Encoding").empty())
      expected *= TransferGate::kUsualCompressionRatio;
    expected = complete ? size_ : std::clamp(expected, size_, max_bytes_);
    // The body, its tensors and the reply, and the parser's index of the JSON.
    return 3 * expected + kJsonParserBytes * JsonBytes(expected);
  }

  void Cancel() override { state_->cancelled = true; }

 private:
  static constexpr int64_t kPadding = kJsonPadding;

  struct State {
    Call call;
    Buffer body;
    std::atomic<bool> cancelled = false;
  };

  // The part of a body of that size that is JSON.
  int64_t JsonBytes(int64_t body_bytes) const {
    int64_t bytes = 0;
    if (!absl::SimpleAtoi(state_->call.request.Header(kJsonSizeHeader), &bytes)) return body_bytes;
    return std::clamp<int64_t>(bytes, 0, body_bytes);
  }

  // The capacity grows with the bytes received, not with what Content-Length promises.
  int64_t CapacityFor(int64_t needed) const {
    constexpr int64_t kFirstBytes = TransferGate::kLargeBytes;
    const int64_t promised = state_->call.request.content_length.value_or(0);
    if (needed > promised) return std::min(2 * needed, max_bytes_);
    if (needed <= kFirstBytes) return std::min(promised, kFirstBytes);
    // Few steps keep the copying short, and the last one adds little to the peak.
    constexpr int64_t kSecondBytes = 1 << 20;
    int64_t capacity = promised;
    while (capacity > kSecondBytes && capacity / 8 >= needed) capacity /= 8;
    return capacity;
  }

  std::shared_ptr<State> state_;
  int64_t max_bytes_;
  CallHandler handler_;
  int64_t size_ = 0;
};

}  // namespace

Admission WholeBody(Call call, int64_t max_bytes, CallHandler handler) {
  if (call.request.content_length > max_bytes) return TooLarge(call, max_bytes);
  return std::make_unique<BufferedExchange>(std::move(call), max_bytes, handler);
}

void RespondFromBackground(Api& api, const Respond& respond,
                           std::function<absl::StatusOr<HttpResponse>()> work) {
  const absl::Status started =
      api.InBackground([respond, work = std::move(work)] { respond(ResponseOrError(work())); });
  if (!started.ok()) respond(ErrorResponse(started));
}

HttpResponse ResponseOrError(absl::StatusOr<HttpResponse> result) {
  return result.ok() ? *std::move(result) : ErrorResponse(result.status());
}

}  // namespace onnxd
