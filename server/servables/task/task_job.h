// One request to a task, from its inputs to its outputs. task_servable.cc says when each step runs.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/servable.h"
#include "server/servables/task/task.h"

namespace onnxd {

// An item goes through Examine, GraphRequest and Accept. Different items may be at work on
// different threads.
class TaskJob {
 public:
  // `task` must outlive the job.
  TaskJob(const Task& task, InferRequest request);

  // Checks the request's tensors and options, and splits it into items. It reads no text or file.
  absl::Status Start();

  size_t size() const { return items_.size(); }
  // False if the items are complete once they have been examined.
  bool runs_graph() const { return !lists_tokens_; }
  const InferRequest& request() const { return request_; }
  // Interrupts the steps in progress, and the job's requests to the graph.
  void Stop() { stop_ = true; }

  absl::Status Examine(size_t item);
  // Call this once all items have been examined. It renumbers them by length, so that texts which
  // can share a run reach the graph together.
  void SortByLength();
  int64_t TokensOf(size_t item) const;
  absl::StatusOr<InferRequest> GraphRequest(size_t item);
  absl::Status Accept(size_t item, const std::vector<InferOutput>& graph_outputs);

  // Once every item is complete. `class_labels` is for the output "scores".
  absl::StatusOr<InferResult> Result(std::string_view class_labels);

 private:
  absl::Status ChooseOutputs();
  absl::Status MakeItems();
  // Says which text or image is at fault.
  absl::Status AtItem(size_t item, const absl::Status& status) const;
  absl::StatusOr<Tensor> Stack(size_t output) const;
  RunControl control() const { return {request_.control.deadline, &stop_}; }

  const Task& task_;
  InferRequest request_;
  bool lists_tokens_ = false;
  // In the request's order. `order_` gives the position there of each item number.
  std::vector<TaskItem> items_;
  std::vector<size_t> order_;
  Reservation memory_;
  std::atomic<bool> stop_ = false;
};

}  // namespace onnxd
