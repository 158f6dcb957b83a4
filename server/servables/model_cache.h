// A model's use of the response cache.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "engine/graph/report.h"
#include "server/servables/servable.h"

namespace onnxd {

class ResponseCache;

// The entries of one load of a model, which end with this. Thread-safe.
class ModelCache {
 public:
  ModelCache(std::shared_ptr<ResponseCache> cache, std::shared_ptr<ModelStats> stats);
  ModelCache(const ModelCache&) = delete;
  ModelCache& operator=(const ModelCache&) = delete;
  ~ModelCache();

  // Finishes `sink` from the cache and returns null, or else returns the sink to submit the request
  // with, which stores a success. For an ensemble, `members` has Servable::cache_id of each version
  // that the request would run on.
  std::unique_ptr<ReplySink> Answer(const InferRequest& request, std::unique_ptr<ReplySink> sink,
                                    std::vector<uint64_t> members = {}) const;

 private:
  const std::shared_ptr<ResponseCache> cache_;
  const std::shared_ptr<ModelStats> stats_;
  const uint64_t id_;
};

// Sets Servable::cache_id and, if the model's config asks for it, puts the cache in front of it. An
// ensemble uses a ModelCache itself, since its replies depend on its members' versions.
std::shared_ptr<Servable> WithResponseCache(std::shared_ptr<Servable> servable,
                                            const ModelSummary& summary,
                                            std::shared_ptr<ResponseCache> cache,
                                            std::shared_ptr<ModelStats> stats);

bool DrawsRandomNumbers(const ModelSummary& summary);

// Whether the model writes tokens, which it may choose at random.
bool MaySample(const Servable& servable);

}  // namespace onnxd
