#include "server/servables/ensemble/ensemble_servable.h"

#include <algorithm>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/ensemble/ensemble_members.h"
#include "server/servables/ensemble/member_tensors.h"
#include "server/servables/ensemble/step_gate.h"
#include "server/servables/generation_parameters.h"
#include "server/servables/graph/wire_shapes.h"
#include "server/servables/model_cache.h"
#include "server/servables/sequence_state.h"
#include "server/servables/traced_request.h"

namespace onnxd {
namespace {

using Clock = RunControl::Clock;

struct EnsembleServable final : Servable {
  EnsembleServable(ServingConfig config, EnsemblePlan plan, ModelFinder& finder,
                   std::shared_ptr<ModelStats> stats)
      : shapes(std::move(config)), plan(std::move(plan)), finder(finder), stats(std::move(stats)) {}

  const ServingConfig& signature() const override { return shapes.config(); }
  int64_t resident_bytes() const override { return 0; }
  void Submit(InferRequest request, std::unique_ptr<ReplySink> sink) override;

  const WireShapes shapes;
  const EnsemblePlan plan;
  ModelFinder& finder;
  const std::shared_ptr<ModelStats> stats;
  // One for each step, if the config has max_inflight_requests.
  std::vector<std::shared_ptr<StepGate>> gates;
  // Null unless its replies are cached.
  std::unique_ptr<const ModelCache> cache;
};

// One request. Its sink keeps the ensemble alive until the reply.
class EnsembleRun : public std::enable_shared_from_this<EnsembleRun> {
 public:
  EnsembleRun(const EnsembleServable& ensemble, InferRequest request,
              std::unique_ptr<ReplySink> sink)
      : ensemble_(ensemble),
        wiring_(ensemble.plan.wiring),
        steps_(ensemble.plan.inner.ensemble->steps),
        request_(std::move(request)),
        sink_(std::move(sink)),
        values_(wiring_.tensors.size()),
        missing_inputs_(steps_.size(), kSkipped) {}

  void Start() {
    if (ensemble_.cache != nullptr) as_sent_ = std::make_unique<InferRequest>(request_);
    if (const absl::Status status = Admit(); !status.ok()) return sink_->Finish(status);
    if (const SequenceState* state = request_.sequence.state) {
      next_state_ = *state;
      next_state_.steps.resize(steps_.size());
      if (request_.members == nullptr) request_.members = state->members.get();
    }
    if (request_.members != nullptr) return AnswerOrAdvance();
    EnsembleMembers::Find(ensemble_, ensemble_.finder, request_.control,
                          [self = shared_from_this()](auto members) {
                            if (!members.ok()) return self->Fail(members.status());
                            self->next_state_.members = *std::move(members);
                            self->request_.members = self->next_state_.members.get();
                            self->AnswerOrAdvance();
                          });
  }

 private:
  static constexpr int kSkipped = -1;

  struct Slot {
    // Null for an optional tensor that has no value.
    Tensor tensor;
    // The ports that have yet to read it, and the reply if that does. The last one takes it away.
    int uses = 0;
  };

  // Counts a step as an ordinary request to its member.
  class StepSink final : public ReplySink {
   public:
    StepSink(std::shared_ptr<EnsembleRun> run, int step, ModelStats& stats)
        : run_(std::move(run)), step_(step), stats_(stats) {}

    void Finish(absl::StatusOr<InferResult> result) override {
      const std::chrono::nanoseconds total = Clock::now() - start_;
      const bool counted = !run_->request_.uncounted;
      if (counted && result.ok()) {
        stats_.RecordSuccess(result->batch_size, total, result->queue_time, result->compute);
        const TokenUsage& usage = result->usage;
        if (usage.tokens > 0) stats_.RecordTokens(usage.tokens, usage.truncated_inputs);
      } else if (counted) {
        stats_.RecordFailure(result.status(), total);
      }
      if (!run_->ensemble_.gates.empty()) run_->ensemble_.gates[step_]->Leave();
      std::exchange(run_, nullptr)->EndStep(step_, std::move(result));
    }

   private:
    std::shared_ptr<EnsembleRun> run_;
    const int step_;
    ModelStats& stats_;
    const Clock::time_point start_ = Clock::now();
  };

  // Leaves in `request_` only what the steps inherit.
  absl::Status Admit() ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(mutex_);
    const ServingConfig& config = ensemble_.signature();
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ensemble_.shapes.ShapeRequest(request_));
    for (NamedValue& input : std::exchange(request_.inputs, {})) {
      const TensorConfig* listed = FindTensor(config.inputs, input.name);
      if (listed == nullptr) return Invalid("the ensemble has no input %s", Quoted(input.name));
      Tensor& tensor = values_[wiring_.inputs[listed - config.inputs.data()]].tensor;
      if (tensor) return Invalid("input %s is there twice", Quoted(input.name));
      tensor = std::move(input.value.tensor());
      if (tensor.dtype() != listed->dtype) {
        return Invalid("input %s: expected %v, but got %s", Quoted(input.name), listed->dtype,
                       tensor.TypeString());
      }
      if (config.max_batch_size > 0) reply_.batch_size = tensor.dim(0);
    }
    for (size_t i = 0; i < config.inputs.size(); ++i) {
      if (values_[wiring_.inputs[i]].tensor || config.inputs[i].optional) continue;
      return Invalid("input %s is missing", Quoted(config.inputs[i].name));
    }
    for (const std::string& name : names) {
      const int output = static_cast<int>(FindTensor(config.outputs, name) - config.outputs.data());
      if (std::ranges::count(outputs_, output) > 0) {
        return Invalid("output %s is asked for twice", Quoted(name));
      }
      Need(wiring_.outputs[outputs_.emplace_back(output)]);
    }
    requested_ = std::exchange(request_.outputs, {});
    request_.task.generation.stream = false;
    return absl::OkStatus();
  }

  // The members are known, and with them all that a cached reply depends on.
  void AnswerOrAdvance() ABSL_LOCKS_EXCLUDED(mutex_) {
    if (const std::unique_ptr<InferRequest> as_sent = std::move(as_sent_)) {
      sink_ = ensemble_.cache->Answer(*as_sent, std::move(sink_), request_.members->CacheIds());
      if (sink_ == nullptr) return;
    }
    Advance();
  }

  // Marks the steps that lead to a tensor. The others are skipped.
  void Need(int tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ++values_[tensor].uses;
    const int step = wiring_.tensors[tensor].writer;
    if (step < 0 || missing_inputs_[step] != kSkipped) return;
    missing_inputs_[step] = 0;
    for (const Wiring::Port& input : wiring_.steps[step].inputs) {
      if (wiring_.tensors[input.tensor].writer >= 0) ++missing_inputs_[step];
      Need(input.tensor);
    }
    if (missing_inputs_[step] == 0) ready_.push_back(step);
  }

  // Submits the steps that are ready, and replies if none is left. A step may end before its Submit
  // returns, so only the thread that set `advancing_` does this, in a loop and not by recursion.
  void Advance() ABSL_LOCKS_EXCLUDED(mutex_) {
    mutex_.lock();
    while (submitted_ < ready_.size() && status_.ok()) {
      const int step = ready_[submitted_++];
      InferRequest request = RequestFor(step);
      ++running_;
      mutex_.unlock();
      Submit(step, std::move(request));
      mutex_.lock();
    }
    advancing_ = false;
    // Running steps may borrow the request's inputs, so even a failure waits for them.
    if (running_ > 0) return mutex_.unlock();
    const absl::Status status = status_;
    absl::StatusOr<InferResult> reply = status.ok() ? TakeReply() : status;
    mutex_.unlock();
    reply.ok() ? Succeed(*std::move(reply)) : Fail(reply.status());
  }

  InferRequest RequestFor(int step) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Servable& member = *request_.members->Of(steps_[step]).servable;
    const MemberTensors tensors =
        MemberTensors::Of(member.signature(), member.task(), steps_[step]);
    InferRequest request = request_;
    request.model_name = steps_[step].model;
    if (request.sequence.state != nullptr) request.sequence.state = &next_state_.steps[step];
    for (const auto& [name, number] : wiring_.steps[step].inputs) {
      Slot& slot = values_[number];
      Tensor tensor = --slot.uses == 0 ? std::exchange(slot.tensor, {}) : slot.tensor;
      if (!tensor) continue;
      if (const TensorConfig* wanted = FindTensor(tensors.inputs, name))
        tensors.Fit(*wanted, tensor);
      request.inputs.push_back({name, std::move(tensor)});
    }
    for (const auto& [name, number] : wiring_.steps[step].outputs) {
      if (values_[number].uses > 0) request.outputs.push_back({name});
    }
    if (member.task() != nullptr && (member.task()->kind == TaskKind::kGeneration ||
                                     member.task()->kind == TaskKind::kTranscription)) {
      request.malformed = ApplyOptionInputs(request);
      request.task.generation.stream = false;
    }
    return request;
  }

  void Submit(int step, InferRequest request) ABSL_LOCKS_EXCLUDED(mutex_) {
    if (ensemble_.gates.empty()) return SubmitNow(step, std::move(request));
    ensemble_.gates[step]->Enter(
        request_.control, [self = shared_from_this(), step,
                           request = std::move(request)](const absl::Status& status) mutable {
          status.ok() ? self->SubmitNow(step, std::move(request)) : self->EndStep(step, status);
        });
  }

  void SubmitNow(int step, InferRequest request) ABSL_LOCKS_EXCLUDED(mutex_) {
    const FoundModel& member = request_.members->Of(steps_[step]);
    std::unique_ptr<ReplySink> sink =
        std::make_unique<StepSink>(shared_from_this(), step, *member.stats);
    if (request.trace.call != nullptr) {
      sink = TraceRequest(*member.servable, steps_[step].model, member.version, request,
                          std::move(sink));
    }
    request.malformed.Update(request.control.Check());
    if (!request.malformed.ok()) return sink->Finish(request.malformed);
    // The run may end on another thread, and let go of its members, before this call returns.
    const std::shared_ptr<Servable> servable = member.servable;
    servable->Submit(std::move(request), std::move(sink));
  }

  void EndStep(int step, absl::StatusOr<InferResult> result) ABSL_LOCKS_EXCLUDED(mutex_) {
    {
      const absl::MutexLock lock(mutex_);
      status_.Update(result.status());
      if (result.ok()) Keep(step, *result);
      --running_;
      // Whoever is advancing sees this step's end. Otherwise this thread takes over.
      if (std::exchange(advancing_, true)) return;
    }
    Advance();
  }

  void Keep(int step, InferResult& result) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    reply_.compute += result.compute;
    for (const auto& [name, number] : wiring_.steps[step].outputs) {
      const auto output = std::ranges::find(result.outputs, name, &InferOutput::name);
      if (output != result.outputs.end()) values_[number].tensor = std::move(output->tensor);
      for (const int reader : wiring_.tensors[number].readers) {
        if (missing_inputs_[reader] == kSkipped) continue;
        if (--missing_inputs_[reader] == 0) ready_.push_back(reader);
      }
    }
  }

  absl::StatusOr<InferResult> TakeReply() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const MemberTensors own = MemberTensors::Of(ensemble_.plan.inner);
    std::vector<NamedValue> values;
    for (const int output : outputs_) {
      const TensorConfig& wanted = own.outputs[output];
      Tensor tensor = std::exchange(values_[wiring_.outputs[output]].tensor, {});
      if (tensor && tensor.dtype() != wanted.dtype) {
        return absl::FailedPreconditionError(
            absl::StrFormat("output %s should be %v, but its step gave %s", Quoted(wanted.name),
                            wanted.dtype, tensor.TypeString()));
      }
      if (tensor) own.Fit(wanted, tensor);
      values.push_back({wanted.name, std::move(tensor)});
    }
    ASSIGN_OR_RETURN(reply_.outputs, ensemble_.shapes.ShapeOutputs(requested_, std::move(values),
                                                                   request_.control));
    return std::move(reply_);
  }

  void Succeed(InferResult reply) {
    if (!request_.uncounted) ensemble_.stats->RecordRun(reply.batch_size, reply.compute);
    // The sequence may be idle only for as long as all of its steps may.
    std::chrono::microseconds& limit = next_state_.idle_limit;
    for (const SequenceState& step : next_state_.steps) {
      if (step.idle_limit.count() == 0) continue;
      limit = limit.count() == 0 ? step.idle_limit : std::min(limit, step.idle_limit);
    }
    SequenceState next = std::exchange(next_state_, {});
    if (request_.sequence.state != nullptr) *request_.sequence.state = std::move(next);
    next = {};
    std::exchange(sink_, nullptr)->Finish(std::move(reply));
  }

  void Fail(const absl::Status& status) {
    absl::Status error(status.code(),
                       absl::StrCat("in ensemble '", ensemble_.plan.name, "', ", status.message()));
    status.ForEachPayload([&](auto key, const auto& value) { error.SetPayload(key, value); });
    next_state_ = {};
    std::exchange(sink_, nullptr)->Finish(error);
  }

  const EnsembleServable& ensemble_;
  const Wiring& wiring_;
  const std::vector<EnsembleStep>& steps_;
  InferRequest request_;
  // For the cache, since Admit takes the request apart.
  std::unique_ptr<InferRequest> as_sent_;
  std::unique_ptr<ReplySink> sink_;
  std::vector<RequestedOutput> requested_;
  // The outputs to give, as indices into the config's.
  std::vector<int> outputs_;
  // Holds the members. In a sequence the steps update this copy, so a failure changes no state.
  SequenceState next_state_;

  absl::Mutex mutex_;
  std::vector<Slot> values_ ABSL_GUARDED_BY(mutex_);
  // For each step, how many of its inputs other steps have yet to write.
  std::vector<int> missing_inputs_ ABSL_GUARDED_BY(mutex_);
  // The steps in the order in which they became ready, and how many of them have been submitted.
  std::vector<int> ready_ ABSL_GUARDED_BY(mutex_);
  size_t submitted_ ABSL_GUARDED_BY(mutex_) = 0;
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  // Whether a thread is in Advance, or on its way there.
  bool advancing_ ABSL_GUARDED_BY(mutex_) = true;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  InferResult reply_ ABSL_GUARDED_BY(mutex_);
};

void EnsembleServable::Submit(InferRequest request, std::unique_ptr<ReplySink> sink) {
  std::make_shared<EnsembleRun>(*this, std::move(request), std::move(sink))->Start();
}

}  // namespace

std::shared_ptr<Servable> MakeEnsembleServable(ServingConfig config, EnsemblePlan plan,
                                               ModelFinder& finder, Scheduler& scheduler,
                                               std::shared_ptr<ModelStats> stats,
                                               std::shared_ptr<ResponseCache> cache) {
  auto servable = std::make_shared<EnsembleServable>(std::move(config), std::move(plan), finder,
                                                     std::move(stats));
  const EnsembleConfig& ensemble = *servable->signature().ensemble;
  for (size_t i = 0; i < ensemble.steps.size() && ensemble.max_in_flight > 0; ++i) {
    servable->gates.push_back(std::make_shared<StepGate>(ensemble.max_in_flight, scheduler));
  }
  if (cache != nullptr && servable->signature().response_cache) {
    servable->cache = std::make_unique<ModelCache>(std::move(cache), servable->stats);
  }
  return servable;
}

const EnsemblePlan& PlanOf(const Servable& ensemble) {
  return static_cast<const EnsembleServable&>(ensemble).plan;
}

}  // namespace onnxd
