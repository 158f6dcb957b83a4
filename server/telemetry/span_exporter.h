// Posts spans to an OpenTelemetry collector, in batches, from a thread of its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "server/telemetry/telemetry_options.h"

namespace onnxd {

// Thread-safe.
class SpanExporter {
 public:
  // The thread keeps the exporter alive until Stop. It is never joined, since a stalled collector
  // would then keep the process from ending.
  static std::shared_ptr<SpanExporter> Start(ExportOptions options);

  // Takes what EncodeSpan gives. Never waits: a span that the queue or the memory budget has no
  // space for is dropped.
  void Add(std::string span);

  // Sends what is queued, and waits briefly for that unless the collector is known to fail. Returns
  // whether the thread has finished.
  bool Stop();

  int64_t exported() const { return exported_; }
  int64_t dropped() const { return dropped_; }

 private:
  struct Queued {
    std::string span;
    Reservation memory;
  };
  struct Attempt {
    // How many spans the collector rejected. UNAVAILABLE if it is worth another attempt.
    absl::StatusOr<int64_t> rejected;
    absl::Duration retry_after;
  };

  explicit SpanExporter(ExportOptions options) : options_(std::move(options)) {}

  void Run();
  void Send(const std::deque<Queued>& batch);
  Attempt Post(const std::string& body) const;
  // Logs when exports begin to fail, and when they work again.
  void NoteOutcome(const absl::Status& status);

  bool IsDue() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || std::ssize(queue_) >= options_.max_batch_spans;
  }

  const ExportOptions options_;
  std::atomic<int64_t> exported_ = 0;
  std::atomic<int64_t> dropped_ = 0;
  absl::Mutex mutex_;
  std::deque<Queued> queue_ ABSL_GUARDED_BY(mutex_);
  bool failing_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace onnxd
