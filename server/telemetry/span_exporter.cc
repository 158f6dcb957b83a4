#include "server/telemetry/span_exporter.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "server/sources/http_get.h"
#include "server/telemetry/otlp_messages.h"

namespace onnxd {
namespace {

constexpr int kMaxAttempts = 5;
constexpr absl::Duration kFirstBackOff = absl::Milliseconds(250);
constexpr absl::Duration kMaxRetryAfter = absl::Seconds(30);
constexpr absl::Duration kMaxStopTime = absl::Milliseconds(200);
constexpr size_t kMaxReplyBytes = 64 << 10;

// Between half of `time` and all of it, so that replicas do not retry together.
absl::Duration Jittered(absl::Duration time) {
  return time * static_cast<int>(50 + NewSpanId() % 51) / 100;
}

}  // namespace

std::shared_ptr<SpanExporter> SpanExporter::Start(ExportOptions options) {
  const std::shared_ptr<SpanExporter> exporter(new SpanExporter(std::move(options)));
  std::thread([exporter] { exporter->Run(); }).detach();
  return exporter;
}

void SpanExporter::Add(std::string span) {
  absl::StatusOr<Reservation> memory = Reservation::Make(std::ssize(span));
  const absl::MutexLock lock(mutex_);
  if (memory.ok() && std::ssize(queue_) < options_.max_queued_spans) {
    queue_.push_back({std::move(span), *std::move(memory)});
  } else {
    ++dropped_;
  }
}

bool SpanExporter::Stop() {
  const absl::MutexLock lock(mutex_);
  const bool waits = !std::exchange(stopping_, true) && !failing_;
  return mutex_.AwaitWithTimeout(absl::Condition(&stopped_),
                                 waits ? kMaxStopTime : absl::ZeroDuration());
}

void SpanExporter::Run() {
  while (true) {
    std::deque<Queued> batch;
    {
      const absl::MutexLock lock(mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(this, &SpanExporter::IsDue),
                              absl::FromChrono(options_.delay));
      stopped_ = stopping_ && queue_.empty();
      if (stopped_) return;
      for (; !queue_.empty() && std::ssize(batch) < options_.max_batch_spans; queue_.pop_front()) {
        batch.push_back(std::move(queue_.front()));
      }
    }
    if (!batch.empty()) Send(batch);
  }
}

void SpanExporter::Send(const std::deque<Queued>& batch) {
  std::string body;
  for (const Queued& each : batch) body += each.span;
  body = EncodeExportRequest(options_.resource, body);
  int64_t lost = std::ssize(batch);
  for (int attempts = 1;; ++attempts) {
    const auto [rejected, retry_after] = Post(body);
    NoteOutcome(rejected.status());
    if (rejected.ok()) lost = std::min(lost, *rejected);
    if (!absl::IsUnavailable(rejected.status()) || attempts == kMaxAttempts) break;
    const absl::Duration pause =
        std::max(retry_after, Jittered(kFirstBackOff * (1 << attempts) / 2));
    const absl::MutexLock lock(mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&stopping_), pause)) break;
  }
  dropped_ += lost;
  exported_ += std::ssize(batch) - lost;
}

SpanExporter::Attempt SpanExporter::Post(const std::string& body) const {
  const absl::StatusOr<std::unique_ptr<HttpReply>> reply =
      HttpPost(options_.url, "Content-Type: application/x-protobuf\r\n" + options_.headers, body,
               {.timeout = std::chrono::ceil<std::chrono::seconds>(options_.timeout),
                .authorities_file = options_.certificate_file});
  if (!reply.ok()) return {reply.status()};
  const int status = (*reply)->status();
  if (status / 100 == 2) {
    std::string answer;
    const auto keep = [&](std::string_view piece) {
      answer += piece;
      return answer.size() < kMaxReplyBytes ? absl::OkStatus() : absl::CancelledError();
    };
    return {(*reply)->ReadBody(keep).ok() ? RejectedSpans(answer) : 0};
  }
  const std::string message = absl::StrCat("it answered ", status);
  if (status != 429 && (status < 502 || status > 504)) {
    return {absl::FailedPreconditionError(message)};
  }
  int seconds = 0;
  if (!absl::SimpleAtoi((*reply)->Header("Retry-After"), &seconds)) seconds = 0;
  return {absl::UnavailableError(message), std::min(absl::Seconds(seconds), kMaxRetryAfter)};
}

void SpanExporter::NoteOutcome(const absl::Status& status) {
  {
    const absl::MutexLock lock(mutex_);
    if (std::exchange(failing_, !status.ok()) == !status.ok()) return;
  }
  const std::string collector = options_.url.Origin();
  status.ok() ? spdlog::info("spans reach {} again", collector)
              : spdlog::warn("cannot export spans to {}: {}", collector, status.message());
}

}  // namespace onnxd
