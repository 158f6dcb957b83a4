// Admission control: divides the memory budget among the large requests and replies of all
// connections.
//
// A Reservation refuses what does not fit, so large requests that arrive together would fail each
// other. Instead each waits here for its turn, and its transport reads no more of it until then.
// When memory is short, the gate also flags the transfers that hold memory and make no progress.
// It only schedules: the transports still reserve every byte. docs/security.md has the rules.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace onnxd {

// Thread-safe. It must outlive its transfers.
class TransferGate {
 public:
  using Clock = std::chrono::steady_clock;
  // Called from any thread when has_turn() or stalled() has become true, possibly just after the
  // transfer was destroyed. It must not block.
  using Notify = std::function<void()>;

  // An HTTP body up to this size bypasses the gate.
  static constexpr int64_t kLargeBytes = 64 << 10;
  // For estimating the size of a compressed request before it has been read.
  static constexpr int64_t kUsualCompressionRatio = 4;

  // A request, from its arrival until its reply is encoded, or a reply until it has been sent.
  class Transfer {
   public:
    Transfer(const Transfer&) = delete;
    Transfer& operator=(const Transfer&) = delete;
    ~Transfer();

    // Whether the rest of the request may be read.
    bool has_turn() const { return has_turn_; }
    // If true, the transport ends the transfer, with StalledError if it still can.
    bool stalled() const { return stalled_; }

    void NoteProgress(int64_t bytes) { moved_bytes_ += bytes; }
    // The whole request has arrived.
    void NoteReceived() { received_ = true; }
    // Lowers the estimate of a request whose size was not known when it was queued.
    void LowerEstimate(int64_t working_bytes) { gate_.LowerEstimate(*this, working_bytes); }
    // Restarts the stall timer of a reply that waits for the server and not for its client.
    void NoteHeldBack() { NoteProgress(kProgressBytes); }

   private:
    friend class TransferGate;

    Transfer(TransferGate& gate, std::string_view client, bool is_reply, int64_t bytes,
             Notify notify)
        : gate_(gate),
          client_(client),
          is_reply_(is_reply),
          notify_(std::move(notify)),
          bytes_(bytes) {}

    TransferGate& gate_;
    const std::string client_;
    const bool is_reply_;
    const Notify notify_;
    std::atomic<bool> has_turn_ = false;
    std::atomic<bool> stalled_ = false;
    std::atomic<bool> received_ = false;
    std::atomic<int64_t> moved_bytes_ = 0;

    // The members below are guarded by the gate's mutex.
    std::list<Transfer*>::iterator position_;
    // A reply's size, or the memory that a request is expected to need.
    int64_t bytes_;
    int lane_ = 0;
    // Whether `bytes_` is counted in the gate's `claimed_bytes_`.
    bool has_claim_ = false;
    // Whether a request has waited so long that other transfers' bytes no longer hold it back.
    bool overdue_ = false;
    Clock::time_point last_progress_ = Clock::now();
    // How much longer than others a reply may go without progress.
    Clock::duration extra_time_{};
    int64_t bytes_at_last_progress_ = 0;
  };

  // Queues a request that needs about `working_bytes` to be parsed, run and answered. If the
  // request is admitted at once, `notify` is not called for the admission. `client` is the peer's
  // address. UNAVAILABLE if too many are waiting.
  absl::StatusOr<std::unique_ptr<Transfer>> Receive(std::string_view client, int64_t working_bytes,
                                                    Notify notify);

  // Tracks a reply. RESOURCE_EXHAUSTED if unsent replies would take too much of the budget. If
  // the transport cannot see its progress, pass the `bytes_ahead` of it that the gate does not know
  // of. It then gets extra time to read those, itself, and the connection's other unsent replies.
  absl::StatusOr<std::unique_ptr<Transfer>> Send(std::string_view client, int64_t bytes,
                                                 Notify notify,
                                                 std::optional<int64_t> bytes_ahead = std::nullopt);

  // Call it about ten times a second.
  void Tick(Clock::time_point now);

  static absl::Status StalledError();

 private:
  // Moving less than this does not count as progress.
  static constexpr int64_t kProgressBytes = 256 << 10;

  void Remove(Transfer& transfer);
  void LowerEstimate(Transfer& request, int64_t working_bytes);
  // Lets received small requests go on without their claims while memory is plentiful.
  void DropClaimsOfQueuedRequests() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Admits waiting requests while memory allows, and appends their transfers to `admitted`.
  void Admit(std::vector<Transfer*>& admitted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Transfer* NextInLane(int lane) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Fits(const Transfer& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The bytes of incomplete requests and unsent replies.
  int64_t BytesInTransit() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t UnsentBytesOf(std::string_view client) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropClaim(Transfer& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  // Both lists are in order of arrival.
  std::list<Transfer*> requests_ ABSL_GUARDED_BY(mutex_);
  std::list<Transfer*> replies_ ABSL_GUARDED_BY(mutex_);
  int waiting_ ABSL_GUARDED_BY(mutex_) = 0;
  // The memory set aside for admitted requests, by lane. Requests that need at most 1/32 of the
  // budget use the small lane, and the others the large lane.
  std::array<int64_t, 2> claimed_bytes_ ABSL_GUARDED_BY(mutex_) = {};
  int64_t unsent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<std::string, int64_t> unsent_by_client_ ABSL_GUARDED_BY(mutex_);
  // When a request of each lane was last answered.
  std::array<Clock::time_point, 2> last_answer_ ABSL_GUARDED_BY(mutex_) = {};
  bool refused_reply_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace onnxd
