#include "server/metrics/call_record.h"

#include <algorithm>
#include <random>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace onnxd {
namespace {

constexpr size_t kMaxTextBytes = 256;
// W3C's limit. A longer one is dropped, since a cut would damage it.
constexpr size_t kMaxTraceStateBytes = 512;

std::string Cut(std::string_view text) { return std::string(text.substr(0, kMaxTextBytes)); }

template <typename Number>
bool ReadHex(std::string_view digits, Number& number) {
  return digits.find_first_not_of("0123456789abcdef") == std::string_view::npos &&
         absl::SimpleHexAtoi(digits, &number);
}

CallFacts FactsOf(const CallRecord::Start& start) {
  CallFacts facts{
      .peer = Cut(start.peer), .route = Cut(start.route), .request_id = Cut(start.request_id)};
  if (const std::optional<TraceContext> context = TraceContext::Parse(start.traceparent)) {
    facts.trace = *context;
    if (start.tracestate.size() <= kMaxTraceStateBytes) facts.trace_state = start.tracestate;
  }
  return facts;
}

}  // namespace

std::optional<TraceContext> TraceContext::Parse(std::string_view traceparent) {
  // VV-TRACE-PARENT-FF. A version after 00 may add fields.
  constexpr size_t kSize = 55;
  const std::string_view text = traceparent;
  if (text.size() < kSize || text[2] != '-' || text[35] != '-' || text[52] != '-') return {};
  TraceContext context;
  uint32_t version = 0;
  uint32_t flags = 0;
  if (!ReadHex(text.substr(0, 2), version) || !ReadHex(text.substr(3, 32), context.trace_id) ||
      !ReadHex(text.substr(36, 16), context.parent_span) || !ReadHex(text.substr(53, 2), flags)) {
    return {};
  }
  if (version == 0xff || (text.size() > kSize && (version == 0 || text[kSize] != '-'))) return {};
  if (context.trace_id == 0 || context.parent_span == 0) return {};
  context.sampled = (flags & 1) != 0;
  return context;
}

uint64_t NewSpanId() {
  // A pointer, so that threads that never trace carry no generator.
  thread_local const auto generator = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::make_unique<std::mt19937_64>(seed);
  }();
  return std::max<uint64_t>((*generator)(), 1);
}

CallRecord::CallRecord(CallObserver& observer, const Start& start)
    : CallRecord(observer, FactsOf(start)) {}

CallRecord::CallRecord(CallObserver& observer, CallFacts facts)
    : observer_(observer), facts_(std::move(facts)) {}

CallRecord::~CallRecord() { End("CANCELLED", "the call ended without an answer"); }

std::shared_ptr<CallRecord> CallRecord::ForMessage() const {
  const absl::MutexLock lock(mutex_);
  return std::shared_ptr<CallRecord>(new CallRecord(
      observer_,
      CallFacts{facts_.peer, facts_.route, facts_.request_id, facts_.trace, facts_.trace_state}));
}

void CallRecord::NameModel(std::string_view model, std::string_view version) {
  const absl::MutexLock lock(mutex_);
  facts_.model = Cut(model);
  facts_.version = Cut(version);
}

void CallRecord::BeginInference(std::string_view model, std::string_view version,
                                std::string_view id) {
  NameModel(model, version);
  const absl::MutexLock lock(mutex_);
  if (sampled_) return;
  if (facts_.request_id.empty()) facts_.request_id = Cut(id);
  EnsureRequestId();
  TraceContext context = facts_.trace;
  if (context.trace_id == 0) context.trace_id = absl::MakeUint128(NewSpanId(), NewSpanId());
  sampled_ = observer_.Samples(model, context);
  if (*sampled_) facts_.trace = context;
}

void CallRecord::AddBytes(int64_t in, int64_t out) {
  const absl::MutexLock lock(mutex_);
  facts_.bytes_in += in;
  facts_.bytes_out += out;
}

void CallRecord::AddTimes(std::chrono::nanoseconds queue, std::chrono::nanoseconds compute) {
  const absl::MutexLock lock(mutex_);
  facts_.queue += queue;
  facts_.compute += compute;
}

void CallRecord::NoteError(std::string_view error) {
  const absl::MutexLock lock(mutex_);
  facts_.error = Cut(error);
}

void CallRecord::EnsureRequestId() {
  if (facts_.request_id.empty()) facts_.request_id = absl::StrFormat("%016x", NewSpanId());
}

std::string CallRecord::RequestIdHeader() {
  const absl::MutexLock lock(mutex_);
  EnsureRequestId();
  return absl::CHexEscape(facts_.request_id);
}

bool CallRecord::sampled() const {
  const absl::MutexLock lock(mutex_);
  return sampled_.value_or(false);
}

void CallRecord::Export(Span span) const {
  if (span.parent == 0) span.parent = span_id_;
  span.error = span.error.substr(0, kMaxTextBytes);
  const absl::MutexLock lock(mutex_);
  observer_.Export(facts_, span);
}

void CallRecord::End(std::string_view status, std::string_view error) {
  const Span::Clock::time_point now = Span::Clock::now();
  const absl::MutexLock lock(mutex_);
  if (std::exchange(ended_, true)) return;
  EnsureRequestId();
  facts_.status = status;
  if (!error.empty()) facts_.error = Cut(error);
  facts_.total = now - start_;
  observer_.Log(facts_);
  if (!sampled_.value_or(false)) return;
  observer_.Export(facts_, {.name = "InferRequest",
                            .id = span_id_,
                            .parent = facts_.trace.parent_span,
                            .start = start_,
                            .end = now,
                            .is_server = true,
                            .error = facts_.error,
                            .attributes = {{"onnxd.route", facts_.route},
                                           {"onnxd.peer", facts_.peer},
                                           {"onnxd.status", facts_.status},
                                           {"triton.request_id", facts_.request_id}}});
}

}  // namespace onnxd
