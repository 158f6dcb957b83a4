#include "server/servables/graph/graph_run.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "server/servables/graph/batch.h"
#include "server/servables/graph/request_queue.h"

namespace onnxd {
namespace {

bool WasStopped(const absl::Status& status) {
  return absl::IsCancelled(status) || absl::IsDeadlineExceeded(status);
}

}  // namespace

GraphRun::GraphRun(QueuedRequests requests) : requests_(std::move(requests)) {
  for (const auto& request : requests_) {
    work_ += request->work;
    tokens_ += request->tokens;
  }
}

bool GraphRun::Abandoned() const {
  return std::ranges::none_of(requests_,
                              [](const auto& request) { return request->control.Check().ok(); });
}

void GraphRun::Execute(const Model& model, const WireShapes& shapes,
                       std::chrono::microseconds limit, int threads, NodeProfiler& profiler) {
  start_ = Clock::now();
  const RunControl control{DeadlineAfter(start_, limit), &stop_};
  auto values = profiler.Sample([&](Profile* profile) {
    return RunBatch(model, requests_, control, threads, profile, times_);
  });
  status_ = values.status();
  for (size_t i = 0; status_.ok() && i < requests_.size(); ++i) {
    const auto& shaped = outputs_.emplace_back(
        shapes.ShapeOutputs(requests_[i]->requested_outputs, std::move((*values)[i]), control));
    if (shaped.ok()) {
      for (const InferOutput& output : *shaped) output_bytes_ += output.tensor.byte_size();
    } else if (WasStopped(shaped.status()) || absl::IsResourceExhausted(shaped.status())) {
      status_ = shaped.status();
    }
  }
  elapsed_ = Clock::now() - start_;
}

void GraphRun::ExplainStop(const absl::Status& server_stopped, std::chrono::microseconds limit) {
  if (!WasStopped(status_)) return;
  status_ = server_stopped;
  status_.Update(front().control.Check());
  status_.Update(absl::DeadlineExceededError(
      absl::StrFormat("the run was stopped at the limit of %g s (--max-run-seconds)",
                      std::chrono::duration<double>(limit).count())));
}

void GraphRun::Reply(ModelStats& stats) {
  if (status_.ok() && !std::ranges::all_of(requests_, &QueuedRequest::uncounted)) {
    int64_t batch_size = 0;
    for (const auto& request : requests_) batch_size += request->batch_size;
    stats.RecordRun(batch_size, times_);
  }
  for (size_t i = 0; i < requests_.size(); ++i) {
    QueuedRequest& request = *requests_[i];
    if (!status_.ok() || !outputs_[i].ok()) {
      request.sink->Finish(status_.ok() ? outputs_[i].status() : status_);
      continue;
    }
    request.sink->Finish(InferResult{.outputs = *std::move(outputs_[i]),
                                     .batch_size = request.batch_size,
                                     .queue_time = start_ - request.arrival,
                                     .compute = times_});
  }
}

}  // namespace onnxd
