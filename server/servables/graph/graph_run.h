// One run of a graph, for one request or a batch of them, from their inputs to their replies.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "server/servables/graph/queued_request.h"
#include "server/servables/graph/wire_shapes.h"

namespace onnxd {

// Other threads may call Abandoned and Stop while it executes.
class GraphRun {
 public:
  using Clock = RunControl::Clock;

  explicit GraphRun(QueuedRequests requests);

  int64_t size() const { return std::ssize(requests_); }
  QueuedRequest& front() { return *requests_.front(); }
  double work() const { return work_; }
  int64_t tokens() const { return tokens_; }

  // Whether all its requests are cancelled or past their deadlines.
  bool Abandoned() const;
  void Stop() { stop_ = true; }

  // Runs the model and shapes the outputs. `limit` bounds the time of both together; 0 is no limit.
  void Execute(const Model& model, const WireShapes& shapes, std::chrono::microseconds limit,
               int threads, NodeProfiler& profiler);

  // Call the methods below only after Execute.

  // Any one request of the batch may have caused a failure.
  const absl::Status& status() const { return status_; }
  Clock::duration elapsed() const { return elapsed_; }
  int64_t output_bytes() const { return output_bytes_; }

  // If the run of a single request was stopped, sets the status to the reason: `server_stopped` if
  // that is not OK, else the request's own deadline or cancellation, else the time limit.
  void ExplainStop(const absl::Status& server_stopped, std::chrono::microseconds limit);

  // Either answer the requests, or take them back for a retry.
  void Reply(ModelStats& stats);
  QueuedRequests ReleaseRequests() { return std::move(requests_); }

 private:
  QueuedRequests requests_;
  double work_ = 0;
  int64_t tokens_ = 0;
  std::atomic<bool> stop_ = false;

  absl::Status status_;
  // One for each request, if the status is OK.
  absl::InlinedVector<absl::StatusOr<std::vector<InferOutput>>, 1> outputs_;
  int64_t output_bytes_ = 0;
  Clock::time_point start_;
  Clock::duration elapsed_{};
  ComputeTimes times_;
};

}  // namespace onnxd
