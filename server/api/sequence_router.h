// Keeps the sequences that are in progress: each one's version, its state, and its waiting
// requests.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "server/api/api.h"
#include "server/metrics/exposition.h"
#include "server/servables/sequence_state.h"

namespace onnxd {

// A sequence's requests run one at a time, in order of arrival, on the version that answered its
// start. Holding that version keeps it through a swap or an eviction. Thread-safe; no method waits.
class SequenceRouter {
 public:
  // At most `max_waiting` requests wait behind the running one of a sequence, unless that is 0.
  SequenceRouter(Api& api, int64_t max_waiting) : api_(api), max_waiting_(max_waiting) {}

  // Api::Infer for a request with a sequence id. `version` is the one that it names, or 0.
  void Infer(int64_t version, InferRequest request, InferCallback done);

  // Frees the sequences that have been idle for too long, and fails the waiting requests that are
  // cancelled or late.
  void Tick();

  SequenceCounts Counts() const;

 private:
  using Clock = RunControl::Clock;
  // The model, the id, and the version that the start named.
  using Key = std::tuple<std::string, SequenceId, int64_t>;

  struct Call {
    InferRequest request;
    InferCallback done;
    Clock::time_point arrival = Clock::now();

    // Why it should wait no longer.
    absl::Status Check(Clock::time_point now) const;
  };

  // What a sequence that has been started holds.
  struct Live {
    ModelVersionPtr model;
    SequenceState state;
    Clock::time_point expiry;
  };

  struct Sequence {
    Reservation memory;
    std::optional<Live> live;
    std::list<Call> waiting;
    // The running request updates this copy of the state.
    SequenceState next_state;
    bool running = false;
    // Whether a thread is in Advance, or on its way there.
    bool advancing = false;
  };
  using Sequences = std::map<Key, Sequence>;
  // It stays valid while `running` or `advancing` is set.
  using Entry = Sequences::iterator;

  Entry FindEntry(const Key& key, bool start) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Advance(Entry entry) ABSL_LOCKS_EXCLUDED(mutex_);
  // `model` is null unless the call continues a live sequence.
  void Run(Entry entry, Call call, const ModelVersionPtr& model) ABSL_LOCKS_EXCLUDED(mutex_);
  void Finish(Entry entry, bool end, const InferCallback& done,
              absl::StatusOr<InferResponse> response) ABSL_LOCKS_EXCLUDED(mutex_);

  Api& api_;
  const int64_t max_waiting_;
  mutable absl::Mutex mutex_;
  int64_t expired_count_ ABSL_GUARDED_BY(mutex_) = 0;
  Sequences sequences_ ABSL_GUARDED_BY(mutex_);
  // Tick looks at the sequences only from this time on.
  Clock::time_point next_sweep_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::max();
};

}  // namespace onnxd
