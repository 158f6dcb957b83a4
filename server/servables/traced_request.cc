#include "server/servables/traced_request.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/metrics/call_record.h"

namespace onnxd {
namespace {

using Clock = Span::Clock;

std::chrono::nanoseconds Sum(const ComputeTimes& times) {
  return times.input + times.infer + times.output;
}

class TracedSink final : public ReplySink {
 public:
  TracedSink(TraceHandle trace, std::string_view name, int64_t version, bool has_steps,
             std::unique_ptr<ReplySink> next)
      : trace_(std::move(trace)),
        name_(name),
        version_(version),
        has_steps_(has_steps),
        next_(std::move(next)) {}

  uint64_t span_id() const { return span_id_; }

  void Send(InferResult piece) override { next_->Send(std::move(piece)); }
  bool Congested() const override { return next_->Congested(); }

  void Finish(absl::StatusOr<InferResult> result) override {
    CallRecord& call = *trace_.call;
    // An ensemble's times are those of its steps, which add their own.
    if (result.ok() && !has_steps_) call.AddTimes(result->queue_time, Sum(result->compute));
    if (trace_.parent_span == 0) call.NoteError(result.status().message());
    if (call.sampled()) ExportSpans(result);
    next_->Finish(std::move(result));
  }

 private:
  void ExportSpans(const absl::StatusOr<InferResult>& result) const {
    const Clock::time_point now = Clock::now();
    Span span{.name = name_,
              .id = span_id_,
              .parent = trace_.parent_span,
              .start = start_,
              .end = now,
              .error = result.status().message(),
              .attributes = {{"triton.model_name", name_}, {"triton.model_version", version_}}};
    const bool from_cache = result.ok() && result->from_cache;
    if (from_cache) span.attributes.emplace_back("onnxd.cache", "hit");
    trace_.call->Export(std::move(span));
    if (!result.ok() || from_cache || has_steps_) return;
    // Servables report durations. Those of a task's parallel runs can add up to more than the span.
    const Clock::time_point dequeued = std::min(start_ + result->queue_time, now);
    trace_.call->Export({.name = "queue", .parent = span_id_, .start = start_, .end = dequeued});
    trace_.call->Export({.name = "compute",
                         .parent = span_id_,
                         .start = dequeued,
                         .end = std::min(dequeued + Sum(result->compute), now),
                         .attributes = {{"onnxd.batch_size", result->batch_size}}});
  }

  const TraceHandle trace_;
  const std::string name_;
  const int64_t version_;
  const bool has_steps_;
  const std::unique_ptr<ReplySink> next_;
  const uint64_t span_id_ = NewSpanId();
  const Clock::time_point start_ = Clock::now();
};

}  // namespace

std::unique_ptr<ReplySink> TraceRequest(const Servable& model, std::string_view name,
                                        int64_t version, InferRequest& request,
                                        std::unique_ptr<ReplySink> sink) {
  TraceHandle& trace = request.trace;
  if (trace.parent_span == 0) trace.call->BeginInference(name, absl::StrCat(version));
  auto traced = std::make_unique<TracedSink>(
      trace, name, version, model.signature().ensemble != nullptr, std::move(sink));
  trace.parent_span = traced->span_id();
  return traced;
}

}  // namespace onnxd
