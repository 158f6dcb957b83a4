#include "server/api/sequence_router.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "server/api/retry_request.h"
#include "server/servables/graph/request_queue.h"

namespace onnxd {
namespace {

// A sequence's entry and bookkeeping. Its tensors are counted on their own.
constexpr int64_t kBytesPerSequence = 1024;

int64_t BytesOf(const InferRequest& request) {
  const auto* text = std::get_if<std::string>(&request.sequence.id);
  return kBytesPerSequence + std::ssize(request.model_name) + (text ? std::ssize(*text) : 0);
}

void Refuse(const ModelVersionPtr& model, InferRequest request, const InferCallback& done,
            const absl::Status& why) {
  if (model == nullptr) return done(why);
  // That way it is counted as the model's failure.
  request.malformed = why;
  SubmitRequest(model, std::move(request), done);
}

}  // namespace

absl::Status SequenceRouter::Call::Check(Clock::time_point now) const {
  if (now < DeadlineAfter(arrival, request.timeout)) return request.control.Check();
  return absl::UnavailableError("Request timeout expired");
}

void SequenceRouter::Infer(int64_t version, InferRequest request, InferCallback done) {
  // Reserving may evict models, so it is done without the lock.
  absl::StatusOr<Reservation> memory =
      request.sequence.start ? Reservation::Make(BytesOf(request)) : Reservation();
  if (!memory.ok()) {
    const ModelVersionPtr model =
        api_.Find(request.model_name, request.model_version).value_or(nullptr);
    return Refuse(model, std::move(request), done, memory.status());
  }
  Key key(request.model_name, request.sequence.id, version);
  absl::ReleasableMutexLock lock(mutex_);
  const auto entry = FindEntry(key, request.sequence.start);
  Sequence& sequence = entry->second;
  if (max_waiting_ > 0 && std::ssize(sequence.waiting) >= max_waiting_) {
    const ModelVersionPtr model = sequence.live ? sequence.live->model : nullptr;
    lock.Release();
    return Refuse(model, std::move(request), done,
                  absl::UnavailableError(absl::StrFormat(
                      "Exceeds maximum queue size: %d requests of this sequence wait "
                      "(--max-queue-size)",
                      max_waiting_)));
  }
  if (request.sequence.start) sequence.memory = *std::move(memory);
  sequence.waiting.push_back({std::move(request), std::move(done)});
  if (sequence.running || sequence.advancing) {
    next_sweep_ = Clock::time_point::min();
    return;
  }
  sequence.advancing = true;
  lock.Release();
  Advance(entry);
}

// Each version has its own ids. But a client may name the version in some requests and not in
// others.
SequenceRouter::Entry SequenceRouter::FindEntry(const Key& key, bool start) {
  const auto& [name, id, version] = key;
  if (const auto exact = sequences_.find(key); exact != sequences_.end()) return exact;
  for (auto each = sequences_.lower_bound({name, id, 0});
       each != sequences_.end() && get<0>(each->first) == name && get<1>(each->first) == id;
       ++each) {
    const std::optional<Live>& live = each->second.live;
    if (live && (version == 0 ? !start : live->model->version == version)) return each;
  }
  return sequences_.try_emplace(key).first;
}

// A request may end before Run returns, so this is a loop and not a recursion.
void SequenceRouter::Advance(Entry entry) {
  Sequence& sequence = entry->second;
  while (true) {
    // These may hold the last reference to a model, so they are freed after the lock.
    std::optional<Live> expired;
    Sequences::node_type ended;
    absl::ReleasableMutexLock lock(mutex_);
    if (sequence.running || sequence.waiting.empty()) {
      sequence.advancing = false;
      if (!sequence.running && !sequence.live) ended = sequences_.extract(entry);
      return;
    }
    Call call = std::move(sequence.waiting.front());
    sequence.waiting.pop_front();
    sequence.running = true;
    if (sequence.live && call.arrival >= sequence.live->expiry) expired.swap(sequence.live);
    if (expired) ++expired_count_;
    const bool continues = sequence.live && !call.request.sequence.start;
    if (continues) sequence.next_state = sequence.live->state;
    if (continues || call.request.sequence.start) {
      call.request.sequence.state = &sequence.next_state;
    }
    const ModelVersionPtr model = continues ? sequence.live->model : nullptr;
    lock.Release();
    Run(entry, std::move(call), model);
  }
}

void SequenceRouter::Run(Entry entry, Call call, const ModelVersionPtr& model) {
  InferCallback done = [this, entry, end = call.request.sequence.end,
                        done = std::move(call.done)](absl::StatusOr<InferResponse> response) {
    Finish(entry, end, done, std::move(response));
  };
  call.request.malformed.Update(call.request.control.Check());
  if (model != nullptr) return SubmitHolding(model, std::move(call.request), std::move(done));
  // Without a start this still goes to the model, which knows whether that is an error.
  const auto request = std::make_shared<InferRequest>(std::move(call.request));
  const auto submit = [request, done](const absl::StatusOr<ModelVersionPtr>& found) {
    found.ok() ? SubmitHolding(*found, std::move(*request), done) : done(found.status());
  };
  api_.AwaitModel(request->model_name, request->model_version,
                  [this, request, submit](const absl::Status& status) {
                    if (!status.ok()) return submit(status);
                    api_.Acquire(request->model_name, request->model_version,
                                 RunControl(request->control), submit);
                  });
}

void SequenceRouter::Finish(Entry entry, bool end, const InferCallback& done,
                            absl::StatusOr<InferResponse> response) {
  Sequence& sequence = entry->second;
  {
    Live next{.state = std::exchange(sequence.next_state, {})};
    std::optional<Live> before;
    const absl::MutexLock lock(mutex_);
    if (response.ok()) before.swap(sequence.live);
    if (response.ok() && !end && next.state.idle_limit.count() > 0) {
      next.model = response->model;
      sequence.live = std::move(next);
    }
  }
  // The reply goes out before the next request starts, so that replies keep their order too.
  done(std::move(response));
  {
    const absl::MutexLock lock(mutex_);
    if (sequence.live) {
      sequence.live->expiry = Clock::now() + sequence.live->state.idle_limit;
      next_sweep_ = std::min(next_sweep_, sequence.live->expiry);
    }
    sequence.running = false;
    if (std::exchange(sequence.advancing, true)) return;
  }
  Advance(entry);
}

SequenceCounts SequenceRouter::Counts() const {
  const absl::MutexLock lock(mutex_);
  const auto is_live = [](const auto& each) { return each.second.live.has_value(); };
  return {.live = std::ranges::count_if(sequences_, is_live), .expired = expired_count_};
}

void SequenceRouter::Tick() {
  struct Refusal {
    ModelVersionPtr model;
    Call call;
    absl::Status why;
  };
  std::vector<Refusal> refusals;
  std::vector<Sequences::node_type> expired;
  {
    const absl::MutexLock lock(mutex_);
    const Clock::time_point now = Clock::now();
    if (now < next_sweep_) return;
    next_sweep_ = Clock::time_point::max();
    for (auto next = sequences_.begin(); next != sequences_.end();) {
      const auto entry = next++;
      Sequence& sequence = entry->second;
      for (auto call = sequence.waiting.begin(); call != sequence.waiting.end();) {
        if (absl::Status why = call->Check(now); !why.ok()) {
          refusals.push_back(
              {sequence.live ? sequence.live->model : nullptr, std::move(*call), why});
          call = sequence.waiting.erase(call);
        } else {
          next_sweep_ = now;
          ++call;
        }
      }
      if (sequence.running || sequence.advancing) continue;
      if (sequence.live && now < sequence.live->expiry) {
        next_sweep_ = std::min(next_sweep_, sequence.live->expiry);
      } else {
        if (sequence.live) ++expired_count_;
        expired.push_back(sequences_.extract(entry));
      }
    }
  }
  for (auto& [model, call, why] : refusals) Refuse(model, std::move(call.request), call.done, why);
}

}  // namespace onnxd
