#include "server/api/model_broker.h"

#include <algorithm>
#include <future>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/retry_request.h"
#include "server/lifecycle/residency.h"
#include "server/lifecycle/trial.h"
#include "server/servables/transient_faults.h"

namespace onnxd {

bool ModelBroker::IsDirect(const ModelVersion& found) {
  return found.slot == nullptr && !found.trial->on();
}

void ModelBroker::Acquire(WantedModel wanted, const RunControl& control, ModelCallback then,
                          bool may_be_canary) {
  Dispatch({.wanted = {std::move(wanted)},
            .may_be_canary = may_be_canary,
            .control = control,
            .then = [then = std::move(then)](absl::StatusOr<Versions> versions) {
              versions.ok() ? then(std::move(versions->front())) : then(versions.status());
            }});
}

void ModelBroker::Find(std::vector<WantedModel> wanted, const RunControl& control,
                       ModelFinder::Callback done) {
  const bool several = wanted.size() > 1;
  auto then = [done = std::move(done)](absl::StatusOr<Versions> versions) {
    if (!versions.ok()) return done(versions.status());
    std::vector<FoundModel> found;
    found.reserve(versions->size());
    for (const ModelVersionPtr& model : *versions) {
      found.push_back({model->version, {model, model->servable.get()}, model->stats});
    }
    done(std::move(found));
  };
  Dispatch({.wanted = std::move(wanted),
            .control = control,
            .then = std::move(then),
            .holds_and_waits = several});
}

absl::StatusOr<ModelVersionPtr> ModelBroker::Choose(const WantedModel& wanted,
                                                    bool may_be_canary) const {
  ASSIGN_OR_RETURN(ModelVersionPtr model, registry_.Find(wanted.name, wanted.version));
  if (wanted.version != 0 || !may_be_canary) return model;
  const std::shared_ptr<Trial> trial = model->trial->Get();
  if (trial == nullptr || !trial->TakesNext()) return model;
  // A canary that does not load leaves its share to the active version.
  return registry_.Find(wanted.name, trial->plan().version).value_or(model);
}

void ModelBroker::Dispatch(Waiter waiter) {
  for (const WantedModel& wanted : waiter.wanted) {
    absl::StatusOr<ModelVersionPtr> model = Choose(wanted, waiter.may_be_canary);
    if (!model.ok()) return waiter.then(model.status());
    waiter.chosen.push_back(*std::move(model));
  }
  if (waiter.chosen.empty() || waiter.chosen[0]->slot == nullptr) {
    return waiter.then(std::move(waiter.chosen));
  }
  const ModelVersion& first = *waiter.chosen[0];
  const Key key = waiter.holds_and_waits ? Key() : Key(first.name, first.version);
  // A request must not pass those that waited for its version, since it may continue their stream.
  if (waiter.holds_and_waits || !HasQueue(key)) {
    Versions ready;
    for (const ModelVersionPtr& chosen : waiter.chosen) ready.push_back(chosen->slot->Use());
    if (std::ranges::count(ready, ModelVersionPtr()) == 0) return waiter.then(std::move(ready));
  }
  Enqueue(key, std::move(waiter));
}

bool ModelBroker::HasQueue(const Key& key) {
  if (!any_queue_) return false;
  const absl::MutexLock lock(mutex_);
  return queues_.contains(key);
}

void ModelBroker::Enqueue(const Key& key, Waiter waiter) {
  absl::ReleasableMutexLock lock(mutex_);
  const auto [queue, is_new] = queues_.try_emplace(key);
  any_queue_ = true;
  if (!is_new && max_waiting_ > 0 && std::ssize(queue->second) >= max_waiting_) {
    lock.Release();
    return waiter.then(absl::UnavailableError(absl::StrFormat(
        "Exceeds maximum queue size: %d requests wait for model %s to load (--max-queue-size)",
        max_waiting_, Quoted(waiter.wanted[0].name))));
  }
  queue->second.push_back(std::make_shared<Waiter>(std::move(waiter)));
  lock.Release();
  if (is_new) threads_.Run([this, key] { ServeQueue(key); });
}

void ModelBroker::ServeQueue(const Key& key) {
  while (true) {
    std::shared_ptr<Waiter> first;
    Versions chosen;
    {
      const absl::MutexLock lock(mutex_);
      if (queues_[key].empty()) {
        queues_.erase(key);
        any_queue_ = !queues_.empty();
        return;
      }
      first = queues_[key].front();
      chosen = first->chosen;
    }
    const absl::StatusOr<Versions> loaded = Load(chosen);
    Waiters served;
    {
      const absl::MutexLock lock(mutex_);
      Waiters& queue = queues_[key];
      if (key != Key()) {
        served.swap(queue);
      } else if (!queue.empty() && queue.front() == first) {
        served.splice(served.end(), queue, queue.begin());
      }
    }
    for (const std::shared_ptr<Waiter>& waiter : served) {
      if (loaded.ok() && loaded->empty()) {
        waiter->chosen.clear();
        Dispatch(std::move(*waiter));
      } else {
        std::exchange(waiter->then, nullptr)(loaded);
      }
    }
  }
}

absl::StatusOr<ModelBroker::Versions> ModelBroker::Load(const Versions& chosen) {
  Versions loaded;
  for (const ModelVersionPtr& found : chosen) {
    ASSIGN_OR_RETURN(ModelVersionPtr version, registry_.Use(*found, loaded));
    if (version == nullptr) return Versions();
    loaded.push_back(std::move(version));
  }
  return loaded;
}

void ModelBroker::Tick() {
  if (!any_queue_) return;
  std::vector<std::pair<std::shared_ptr<Waiter>, absl::Status>> ended;
  {
    const absl::MutexLock lock(mutex_);
    for (auto& [key, queue] : queues_) {
      queue.remove_if([&](const std::shared_ptr<Waiter>& waiter) {
        const absl::Status status = waiter->control.Check();
        if (!status.ok()) ended.emplace_back(waiter, status);
        return !status.ok();
      });
    }
  }
  for (const auto& [waiter, status] : ended) {
    const std::string what = "while waiting for model " + Quoted(waiter->wanted[0].name);
    std::exchange(waiter->then, nullptr)(At(what, status));
  }
}

void ModelBroker::Submit(const ModelVersionPtr& model, InferRequest request, InferCallback done,
                         std::shared_ptr<PieceSink> pieces) {
  // A stream that has begun cannot start again. An input that has not been read may ask for one.
  const TaskInfo* task = model->servable->task();
  const bool may_stream = pieces != nullptr && task != nullptr && Generates(task->kind);
  if (!on_demand_ || may_stream) {
    return SubmitRequest(model, std::move(request), std::move(done), std::move(pieces));
  }
  const auto copy = std::make_shared<InferRequest>(request);
  const auto retry = [this, wanted = WantedModel{model->name, model->version}, copy,
                      done](const absl::Status& failure) {
    if (!absl::IsResourceExhausted(failure) || !IsMemoryShortage(failure.message())) return false;
    const ModelVersionPtr found = registry_.Find(wanted.name, wanted.version).value_or(nullptr);
    if (found == nullptr) return false;
    auto then = [this, copy, done](const absl::StatusOr<Versions>& versions) {
      versions.ok() ? RunAlone(versions->front(), std::move(*copy), done) : done(versions.status());
    };
    Enqueue(Key(), {.wanted = {wanted},
                    .control = copy->control,
                    .then = std::move(then),
                    .chosen = {found},
                    .holds_and_waits = true});
    return true;
  };
  SubmitWithRetry(model, std::move(request), std::move(done), nullptr, retry);
}

void ModelBroker::RunAlone(const ModelVersionPtr& model, InferRequest request, InferCallback done) {
  const ModelVersionPtr found = registry_.Find(model->name, model->version).value_or(nullptr);
  if (found == nullptr) return SubmitRequest(model, std::move(request), std::move(done));
  found->slot->residency().RunAlone({&model, 1}, RunControl(request.control), [&] {
    const auto answered = std::make_shared<std::promise<void>>();
    SubmitRequest(model, std::move(request),
                  [answered, done = std::move(done)](absl::StatusOr<InferResponse> response) {
                    done(std::move(response));
                    answered->set_value();
                  });
    // A run takes its memory early. An ensemble may also need loads, which wait for this claim.
    answered->get_future().wait_for(std::chrono::seconds(1));
  });
}

}  // namespace onnxd
