// What is known about one call, for the access log and for traces. With both off, none is made.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/numeric/int128.h"
#include "absl/synchronization/mutex.h"

namespace onnxd {

// A place in a W3C trace.
struct TraceContext {
  // nullopt if the header is malformed, or an id is all zeros.
  static std::optional<TraceContext> Parse(std::string_view traceparent);

  absl::uint128 trace_id = 0;
  // The caller's span. 0 if the trace starts here.
  uint64_t parent_span = 0;
  bool sampled = false;
};

// Random, and never 0.
uint64_t NewSpanId();

struct Span {
  using Clock = std::chrono::steady_clock;

  std::string_view name;
  uint64_t id = NewSpanId();
  uint64_t parent = 0;
  Clock::time_point start;
  Clock::time_point end;
  // Set for the span of the call itself.
  bool is_server = false;
  // Empty if it succeeded.
  std::string_view error;
  std::vector<std::pair<std::string_view, std::variant<std::string_view, int64_t>>> attributes;
};

// The texts come from clients. They are cut to a few hundred bytes, but are not escaped.
struct CallFacts {
  std::string peer;
  // "POST /v2/models/m/infer", or a gRPC method's path.
  std::string route;
  std::string request_id;
  TraceContext trace;
  std::string trace_state;
  std::string model;
  std::string version;
  // An HTTP status, or the name of a gRPC code.
  std::string status;
  // Empty if it succeeded.
  std::string error;
  int64_t bytes_in = 0;
  int64_t bytes_out = 0;
  std::chrono::nanoseconds total{0};
  std::chrono::nanoseconds queue{0};
  std::chrono::nanoseconds compute{0};
};

// Where records go. Thread-safe, and no method waits.
class CallObserver {
 public:
  virtual ~CallObserver() = default;

  // Whether to trace this call to `model`. It is asked once.
  virtual bool Samples(std::string_view model, const TraceContext& context) = 0;
  virtual void Export(const CallFacts& call, const Span& span) = 0;
  virtual void Log(const CallFacts& call) = 0;
};

// Thread-safe.
class CallRecord {
 public:
  // The headers are empty if absent.
  struct Start {
    std::string_view peer;
    std::string_view route;
    std::string_view request_id;
    std::string_view traceparent;
    std::string_view tracestate;
  };

  // `observer` must outlive the record.
  CallRecord(CallObserver& observer, const Start& start);
  // Ends a call that was never answered.
  ~CallRecord();

  // A record for one request of a gRPC stream, with the stream's headers.
  std::shared_ptr<CallRecord> ForMessage() const;

  void NameModel(std::string_view model, std::string_view version);
  // Names the model and, the first time, decides whether the call is traced. `id` is that of the
  // request's message, which stands in for a missing x-request-id.
  void BeginInference(std::string_view model, std::string_view version, std::string_view id = {});
  void AddBytes(int64_t in, int64_t out);
  void AddTimes(std::chrono::nanoseconds queue, std::chrono::nanoseconds compute);
  // For a failure that the status cannot tell, as in a streamed response.
  void NoteError(std::string_view error);

  // In printable ASCII, for a header of the reply. One is made up if the call has brought none.
  std::string RequestIdHeader();

  bool sampled() const;
  // A parent of 0 is the span of the call.
  void Export(Span span) const;

  // Writes the line and the span of the call. Later calls do nothing.
  void End(std::string_view status, std::string_view error);

 private:
  CallRecord(CallObserver& observer, CallFacts facts);

  void EnsureRequestId() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  CallObserver& observer_;
  const Span::Clock::time_point start_ = Span::Clock::now();
  const uint64_t span_id_ = NewSpanId();
  mutable absl::Mutex mutex_;
  CallFacts facts_ ABSL_GUARDED_BY(mutex_);
  // nullopt until an inference begins.
  std::optional<bool> sampled_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace onnxd
