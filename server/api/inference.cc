#include "server/api/inference.h"

#include <spdlog/spdlog.h>

#include <random>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/retry_request.h"
#include "server/lifecycle/shadows.h"
#include "server/servables/generation_parameters.h"
#include "server/servables/room_wait.h"
#include "server/servables/traced_request.h"
#include "server/servables/transient_faults.h"

namespace onnxd {
namespace {

// Holds the version until the reply has been handed on, so that a swap fails no request.
class CountingSink final : public ReplySink {
 public:
  CountingSink(ModelVersionPtr model, InferCallback done, std::shared_ptr<PieceSink> pieces,
               Retry retry, std::unique_ptr<ShadowCopy> shadow)
      : model_(std::move(model)),
        done_(std::move(done)),
        pieces_(std::move(pieces)),
        retry_(std::move(retry)),
        shadow_(std::move(shadow)) {}

  void Send(InferResult piece) override {
    if (pieces_ != nullptr) pieces_->Send({model_, std::move(piece.outputs), piece.usage});
  }
  bool Congested() const override { return pieces_ != nullptr && pieces_->Congested(); }

  void Finish(absl::StatusOr<InferResult> result) override {
    const std::chrono::nanoseconds total = RunControl::Clock::now() - admitted_;
    if (retry_ && !result.ok() && retry_(result.status())) return;
    if (shadow_ == nullptr) return Reply(std::move(result), total);
    Shadows& shadows = model_->trial->shadows();
    const bool captured = shadows.Capture(*shadow_, result, total);
    Reply(std::move(result), total);
    if (captured) shadows.Run(std::move(shadow_));
  }

 private:
  void Reply(absl::StatusOr<InferResult>&& result, std::chrono::nanoseconds total) {
    if (result.ok()) {
      model_->stats->RecordSuccess(result->batch_size, total, result->queue_time, result->compute);
      const TokenUsage& usage = result->usage;
      if (usage.tokens > 0) model_->stats->RecordTokens(usage.tokens, usage.truncated_inputs);
      done_(InferResponse{std::move(model_), std::move(result->outputs), usage});
      return;
    }
    model_->stats->RecordFailure(result.status(), total);
    spdlog::log(absl::IsInternal(result.status()) ? spdlog::level::err : spdlog::level::debug,
                "model {} failed a request: {}", Quoted(model_->name), result.status().message());
    done_(result.status());
  }

  ModelVersionPtr model_;
  InferCallback done_;
  const std::shared_ptr<PieceSink> pieces_;
  const Retry retry_;
  std::unique_ptr<ShadowCopy> shadow_;
  const RunControl::Clock::time_point admitted_ = RunControl::Clock::now();
};

// With different seeds, even two equal versions would sample different texts.
void ShareSeed(GenerationOptions& live, GenerationOptions& shadow) {
  if (live.seed || live.temperature == 0.0) return;
  thread_local std::mt19937_64 seeds(std::random_device{}());
  shadow.seed = live.seed = seeds();
}

struct HeldRequest {
  ModelVersionPtr model;
  InferRequest request;
  InferCallback done;
  RoomWait wait;
};

void SubmitUntilThereIsRoom(const std::shared_ptr<HeldRequest>& held) {
  // A run that lacks memory fails only after its back-off. What fails sooner is no run, and must
  // not be repeated in a tight loop.
  static constexpr std::chrono::milliseconds kLeastBackoff{250};
  auto retry = [held, start = RunControl::Clock::now()](const absl::Status& failure) {
    const bool again = absl::IsResourceExhausted(failure) && IsMemoryShortage(failure.message()) &&
                       RunControl::Clock::now() - start >= kLeastBackoff &&
                       held->wait.ShouldRetry(*held->model->stats);
    if (again) SubmitUntilThereIsRoom(held);
    return again;
  };
  SubmitWithRetry(held->model, held->request, held->done, nullptr, std::move(retry));
}

}  // namespace

void SubmitHolding(const ModelVersionPtr& model, InferRequest request, InferCallback done) {
  // An ensemble's members are busy with this very request, and its earlier steps may have state.
  if (!HasRoomMaker() || model->config().ensemble) {
    return SubmitRequest(model, std::move(request), std::move(done));
  }
  SubmitUntilThereIsRoom(std::make_shared<HeldRequest>(model, std::move(request), std::move(done)));
}

void SubmitRequest(const ModelVersionPtr& model, InferRequest request, InferCallback done,
                   std::shared_ptr<PieceSink> pieces) {
  SubmitWithRetry(model, std::move(request), std::move(done), std::move(pieces), nullptr);
}

void SubmitWithRetry(const ModelVersionPtr& model, InferRequest request, InferCallback done,
                     std::shared_ptr<PieceSink> pieces, Retry retry) {
  const TaskInfo* task = model->servable->task();
  const bool generates = task != nullptr && Generates(task->kind);
  // The generator reports a faulty option. A request for its graph's tensors ignores them all.
  if (generates) ApplyOptionInputs(request).IgnoreError();
  if (request.sequence.has_id() && !model->config().sequence && !model->config().ensemble) {
    request.malformed.Update(Unsupported(
        "sequence_id is not supported by model %s, whose config has no sequence_batching",
        Quoted(model->name)));
  }
  bool& streams = request.task.generation.stream;
  streams = streams && generates && pieces != nullptr;
  if (streams) pieces->Begin();
  std::unique_ptr<ShadowCopy> shadow =
      model->trial->on() ? ShadowCopy::Of(model, request) : nullptr;
  if (generates && shadow != nullptr) {
    ShareSeed(request.task.generation, shadow->request.task.generation);
  }
  std::unique_ptr<ReplySink> sink =
      std::make_unique<CountingSink>(model, std::move(done), streams ? std::move(pieces) : nullptr,
                                     std::move(retry), std::move(shadow));
  if (request.trace.call != nullptr) {
    sink = TraceRequest(*model->servable, model->name, model->version, request, std::move(sink));
  }
  if (!request.malformed.ok()) return sink->Finish(request.malformed);
  model->servable->Submit(std::move(request), std::move(sink));
}

}  // namespace onnxd
