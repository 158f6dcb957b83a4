// The interface between the server and every kind of model. load_servable.h says how one is made.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/config/serving_config.h"
#include "server/metrics/model_stats.h"
#include "server/servables/infer_request.h"
#include "server/servables/task_info.h"

namespace onnxd {

struct InferResult {
  // In the requested order. An optional output that has no value is left out.
  std::vector<InferOutput> outputs;
  TokenUsage usage;

  // For the statistics.
  int64_t batch_size = 1;
  std::chrono::nanoseconds queue_time{0};
  ComputeTimes compute;
  bool from_cache = false;
};

// Where the reply to one request goes.
class ReplySink {
 public:
  virtual ~ReplySink() = default;

  // A piece of the reply to a request with GenerationOptions::stream. It never waits, and is called
  // before Finish, with no lock held, by one thread at a time. Finish then gives the last piece.
  virtual void Send(InferResult /*piece*/) {}  // NOLINT(performance-unnecessary-value-param)
  // Whether the client has fallen behind in reading the pieces, so that their source should pause.
  virtual bool Congested() const { return false; }

  // Called exactly once, with no lock held, on any thread: perhaps before Submit returns. What the
  // request borrowed may be freed from then on.
  virtual void Finish(absl::StatusOr<InferResult> result) = 0;
};

// One loaded version of a model. Thread-safe.
class Servable {
 public:
  virtual ~Servable() = default;

  // The tensors and settings that clients are shown.
  virtual const ServingConfig& signature() const = 0;
  // The size of its weights.
  virtual int64_t resident_bytes() const = 0;
  // Null if the model takes only its graph's tensors.
  virtual const TaskInfo* task() const { return nullptr; }

  // Checks the request and queues it. Never waits, but may run a request that takes microseconds.
  virtual void Submit(InferRequest request, std::unique_ptr<ReplySink> sink) = 0;

  // For the response cache: a number that no other load has, or 0 if the model keeps state or draws
  // random numbers. LoadServable sets it.
  uint64_t cache_id = 0;
};

}  // namespace onnxd
