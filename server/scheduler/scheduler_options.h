#pragma once

#include <chrono>
#include <cstdint>

namespace onnxd {

// A refusal names the server flag: --max-queue-size, --max-run-seconds.
struct SchedulerOptions {
  // The number of workers, and so the most concurrent runs.
  int threads = 1;
  // Requests that may wait for one version of a model.
  int64_t max_queue_size = 256;
  std::chrono::microseconds max_run_time = std::chrono::seconds(300);

  // The largest batch that requests are merged into; 1 turns batching off. A model's own
  // max_batch_size overrides this.
  int64_t max_batch_rows = 64;
  // How long a request may wait for others to join it, where the model's config does not say.
  std::chrono::microseconds batch_delay{0};
};

}  // namespace onnxd
