#include "server/servables/model_cache.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "server/servables/response_cache.h"

namespace onnxd {
namespace {

using Clock = RunControl::Clock;

uint64_t NewCacheId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

class StoringSink final : public ReplySink {
 public:
  StoringSink(ResponseCache& cache, ModelStats& stats, ResponseCache::Key key,
              Clock::duration lookup_time, std::unique_ptr<ReplySink> next)
      : cache_(cache),
        stats_(stats),
        key_(std::move(key)),
        lookup_time_(lookup_time),
        next_(std::move(next)) {}

  void Finish(absl::StatusOr<InferResult> result) override {
    if (result.ok()) {
      const Clock::time_point start = Clock::now();
      cache_.Insert(std::move(key_), *result);
      stats_.RecordCacheLookup(/*hit=*/false, lookup_time_ + (Clock::now() - start));
    }
    next_->Finish(std::move(result));
  }

 private:
  // `next_` keeps the model, and so these two, alive.
  ResponseCache& cache_;
  ModelStats& stats_;
  ResponseCache::Key key_;
  const Clock::duration lookup_time_;
  const std::unique_ptr<ReplySink> next_;
};

class CachedServable final : public Servable {
 public:
  CachedServable(std::shared_ptr<Servable> next, std::shared_ptr<ResponseCache> cache,
                 std::shared_ptr<ModelStats> stats)
      : next_(std::move(next)), cache_(std::move(cache), std::move(stats)) {
    cache_id = next_->cache_id;
  }

  const ServingConfig& signature() const override { return next_->signature(); }
  int64_t resident_bytes() const override { return next_->resident_bytes(); }
  const TaskInfo* task() const override { return next_->task(); }

  void Submit(InferRequest request, std::unique_ptr<ReplySink> sink) override {
    if (!MaySample(*next_) || request.task.generation.temperature == 0.0) {
      sink = cache_.Answer(request, std::move(sink));
      if (sink == nullptr) return;
    }
    next_->Submit(std::move(request), std::move(sink));
  }

 private:
  const std::shared_ptr<Servable> next_;
  const ModelCache cache_;
};

}  // namespace

ModelCache::ModelCache(std::shared_ptr<ResponseCache> cache, std::shared_ptr<ModelStats> stats)
    : cache_(std::move(cache)), stats_(std::move(stats)), id_(NewCacheId()) {}

ModelCache::~ModelCache() { cache_->Drop(id_); }

std::unique_ptr<ReplySink> ModelCache::Answer(const InferRequest& request,
                                              std::unique_ptr<ReplySink> sink,
                                              std::vector<uint64_t> members) const {
  const auto is_tensor = [](const NamedValue& input) { return input.value.is_tensor(); };
  if (request.task.generation.stream || request.sequence.has_id() || request.uncounted ||
      std::ranges::count(members, 0) > 0 || !std::ranges::all_of(request.inputs, is_tensor)) {
    return sink;
  }
  const Clock::time_point start = Clock::now();
  std::ranges::sort(members);
  members.insert(members.begin(), id_);
  ResponseCache::Key key = ResponseCache::KeyOf(request, std::move(members));
  std::optional<InferResult> found = cache_->Find(key);
  const Clock::duration time = Clock::now() - start;
  if (!found) {
    return std::make_unique<StoringSink>(*cache_, *stats_, std::move(key), time, std::move(sink));
  }
  stats_->RecordCacheLookup(/*hit=*/true, time);
  sink->Finish(*std::move(found));
  return nullptr;
}

std::shared_ptr<Servable> WithResponseCache(std::shared_ptr<Servable> servable,
                                            const ModelSummary& summary,
                                            std::shared_ptr<ResponseCache> cache,
                                            std::shared_ptr<ModelStats> stats) {
  const ServingConfig& config = servable->signature();
  if (config.sequence != nullptr || DrawsRandomNumbers(summary)) return servable;
  servable->cache_id = NewCacheId();
  if (!config.response_cache || config.ensemble != nullptr) return servable;
  return std::make_shared<CachedServable>(std::move(servable), std::move(cache), std::move(stats));
}

bool DrawsRandomNumbers(const ModelSummary& summary) {
  // Dropout is not among them, since it is refused in training mode.
  constexpr std::array kRandom = {"Bernoulli",        "Multinomial",   "RandomNormal",
                                  "RandomNormalLike", "RandomUniform", "RandomUniformLike"};
  return std::ranges::any_of(kRandom,
                             [&](const char* name) { return summary.operators.contains(name); });
}

bool MaySample(const Servable& servable) {
  const TaskInfo* task = servable.task();
  return task != nullptr &&
         (task->kind == TaskKind::kGeneration || task->kind == TaskKind::kTranscription);
}

}  // namespace onnxd
