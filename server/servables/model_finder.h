// How a servable reaches other models at request time, as an ensemble reaches its members.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/servables/servable.h"

namespace onnxd {

struct WantedModel {
  std::string name;
  // 0 is the active version, or the canary for its share of the calls.
  int64_t version = 0;
};

struct FoundModel {
  int64_t version = 0;
  // The version is not evicted while this is held, so hold it for one request only.
  std::shared_ptr<Servable> servable;
  std::shared_ptr<ModelStats> stats;
};

// Thread-safe.
class ModelFinder {
 public:
  using Callback = std::function<void(absl::StatusOr<std::vector<FoundModel>>)>;

  virtual ~ModelFinder() = default;

  // Gives `done` the models in the order of `wanted`, or the first error. If all are in memory, it
  // does so before returning. Otherwise it loads them on another thread, and `control` limits the
  // wait. Ask for all that a request needs in one call, each model once: a caller that holds one
  // model while it waits for another keeps memory that the load may need. A load function must not
  // wait for `done`.
  virtual void Find(std::vector<WantedModel> wanted, const RunControl& control, Callback done) = 0;
};

}  // namespace onnxd
