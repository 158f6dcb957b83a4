#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "engine/model.h"
#include "server/servables/graph/memory_wait.h"
#include "server/servables/servable.h"

namespace onnxd {

// A request to a graph, from its admission to its reply.
struct QueuedRequest {
  using Clock = RunControl::Clock;

  // The inputs, in the graph's shapes. They have passed Model::Validate.
  std::vector<NamedValue> inputs;
  std::vector<std::string> output_names;
  // As in InferRequest.
  std::vector<RequestedOutput> requested_outputs;
  RunControl control;
  bool uncounted = false;
  std::unique_ptr<ReplySink> sink;

  // Its place in the queue: the priority, then the order of arrival.
  std::pair<uint64_t, uint64_t> rank;
  Clock::time_point arrival;
  // When the request times out in the queue.
  Clock::time_point expiry;

  int64_t batch_size = 1;
  // The total element count of the inputs, plus one. RunCosts estimates a run's time from it.
  double work = 1;
  int64_t input_bytes = 0;
  // If above 0, the request is merged by packing its tokens, and may differ from the others in
  // shape. See PackableTokens.
  int64_t tokens = 0;
  // Whether the request may be batched with others.
  bool mergeable = false;
  // Set once a run of it has failed for lack of memory.
  std::unique_ptr<MemoryWait> memory_wait;
  // The error to reply with, set when the request leaves the queue without running.
  absl::Status refusal;
};

using QueuedRequests = std::vector<std::unique_ptr<QueuedRequest>>;

}  // namespace onnxd
