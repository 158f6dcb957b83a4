#include "server/api/transfer_gate.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "engine/base/evictor.h"
#include "engine/base/memory.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

using namespace std::chrono_literals;

// Requests that need at most 1/32 of the budget have a lane of their own, so that an image or an
// upload's chunk does not wait behind huge requests.
constexpr int kSmallLane = 0;
constexpr int kLargeLane = 1;

// kMaxWaiting limits the queue. A connection with no request in the queue may still join it, up to
// the second, higher limit.
constexpr int kMaxWaiting = 256;
constexpr int kMaxWaitingFirstRequests = 384;

// A client whose progress cannot be seen is expected to read at least this fast.
constexpr int64_t kReadBytesPerMicrosecond = 10;
// A request that must run alone waits this long for other transfers to end. Under steady traffic
// they never all do.
constexpr auto kOverdueTime = 5s;
// While others wait, a request loses its claim if it makes no progress for this long. The request
// continues, but the next one is admitted alongside it.
constexpr auto kSlowSenderTime = 500ms;
// The same timeout for a request that is queued or running. It applies only if no other request in
// its lane is answered meanwhile.
constexpr auto kSlowModelTime = 5s;
// While memory is short, a transfer is ended if it makes no progress for this long.
constexpr auto kStallTime = 5s;

}  // namespace

TransferGate::Transfer::~Transfer() { gate_.Remove(*this); }

absl::Status TransferGate::StalledError() {
  return absl::ResourceExhaustedError(absl::StrFormat(
      "less than %s of the request came in %d s, while others needed its memory (--memory-budget)",
      HumanBytes(kProgressBytes), kStallTime.count()));
}

absl::StatusOr<std::unique_ptr<TransferGate::Transfer>> TransferGate::Receive(
    std::string_view client, int64_t working_bytes, Notify notify) {
  std::unique_ptr<Transfer> request;
  std::vector<Notify> others;
  {
    const absl::MutexLock lock(mutex_);
    const auto waits_for_client = [client](const Transfer* each) {
      return each->client_ == client && !each->has_turn_;
    };
    if (waiting_ >= kMaxWaitingFirstRequests ||
        (waiting_ >= kMaxWaiting && std::ranges::any_of(requests_, waits_for_client))) {
      return absl::UnavailableError(absl::StrFormat(
          "%d large requests are waiting for memory (--memory-budget): try again", waiting_));
    }
    request.reset(
        new Transfer(*this, client, /*is_reply=*/false, working_bytes, std::move(notify)));

    request->lane_ = working_bytes <= MemoryBudget() / 32 ? kSmallLane : kLargeLane;
    request->position_ = requests_.insert(requests_.end(), request.get());
    ++waiting_;
    std::vector<Transfer*> admitted;
    Admit(admitted);
    for (const Transfer* each : admitted) {
      if (each != request.get()) others.push_back(each->notify_);
    }
  }
  for (const Notify& other : others) other();
  return request;
}

absl::StatusOr<std::unique_ptr<TransferGate::Transfer>> TransferGate::Send(
    std::string_view client, int64_t bytes, Notify notify, std::optional<int64_t> bytes_ahead) {
  const absl::MutexLock lock(mutex_);
  // One connection may take 3/8 of the budget, and all together 5/8. Modest replies get another
  // eighth, so that they still pass when clients leave large ones unread.
  const int64_t eighth = MemoryBudget() / 8;
  const int64_t own = UnsentBytesOf(client);
  const int64_t limit = (bytes <= MemoryBudget() / 64 ? 6 : 5) * eighth;
  const bool client_is_over = own > 0 && own + bytes > 3 * eighth;
  if (client_is_over || (unsent_bytes_ > 0 && unsent_bytes_ + bytes > limit)) {
    refused_reply_ = true;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the reply takes %s, but %s left %s of replies unread, and those have used their share of "
        "--memory-budget",
        HumanBytes(bytes), client_is_over ? "this connection has" : "clients have",
        HumanBytes(client_is_over ? own : unsent_bytes_)));
  }
  std::unique_ptr<Transfer> reply(
      new Transfer(*this, client, /*is_reply=*/true, bytes, std::move(notify)));
  reply->has_turn_ = true;
  if (bytes_ahead) {
    reply->extra_time_ =
        std::chrono::microseconds((*bytes_ahead + own + bytes) / kReadBytesPerMicrosecond);
  }
  reply->position_ = replies_.insert(replies_.end(), reply.get());
  unsent_bytes_ += bytes;
  unsent_by_client_[client] += bytes;
  return reply;
}

void TransferGate::Remove(Transfer& transfer) {
  std::vector<Notify> notifications;
  {
    const absl::MutexLock lock(mutex_);
    if (transfer.is_reply_) {
      unsent_bytes_ -= transfer.bytes_;
      int64_t& own = unsent_by_client_[transfer.client_];
      own -= transfer.bytes_;
      if (own == 0) unsent_by_client_.erase(transfer.client_);
      replies_.erase(transfer.position_);
    } else {
      if (!transfer.has_turn_) --waiting_;
      if (transfer.received_) last_answer_[transfer.lane_] = Clock::now();
      DropClaim(transfer);
      requests_.erase(transfer.position_);
    }
    std::vector<Transfer*> admitted;
    Admit(admitted);
    for (const Transfer* each : admitted) notifications.push_back(each->notify_);
  }
  for (const Notify& notify : notifications) notify();
}

// The next Tick admits the requests that now fit.
void TransferGate::LowerEstimate(Transfer& request, int64_t working_bytes) {
  const absl::MutexLock lock(mutex_);
  const int64_t saved = std::max<int64_t>(request.bytes_ - working_bytes, 0);
  request.bytes_ -= saved;
  if (request.has_claim_) claimed_bytes_[request.lane_] -= saved;
}

// The gate cannot know a request's model before it has been read. Without this, the queue of one
// slow model would fill the lane, and requests for idle models would wait behind it.
void TransferGate::DropClaimsOfQueuedRequests() {
  int64_t left = ObtainableMemory();
  for (Transfer* each : requests_) {
    if (each->lane_ != kSmallLane || !each->received_) continue;
    left -= each->bytes_;
    if (left < 0) return;
    DropClaim(*each);
  }
}

void TransferGate::Tick(Clock::time_point now) {
  std::vector<Notify> notifications;
  {
    const absl::MutexLock lock(mutex_);
    const int64_t budget = MemoryBudget();
    const bool memory_is_short = std::exchange(refused_reply_, false) || waiting_ > 0 ||
                                 BytesInTransit() > budget / 8 * 3 ||
                                 ObtainableMemory() < budget / 8;
    std::vector<Transfer*> changed;
    for (const std::list<Transfer*>* transfers : {&requests_, &replies_}) {
      for (Transfer* each : *transfers) {
        if (!each->has_turn_) {
          each->overdue_ = now - each->last_progress_ >= kOverdueTime;
          continue;
        }
        if (const int64_t moved = each->moved_bytes_;
            moved - each->bytes_at_last_progress_ >= kProgressBytes) {
          each->bytes_at_last_progress_ = moved;
          each->last_progress_ = now;
        }
        const Clock::duration quiet = now - each->last_progress_ - each->extra_time_;
        const bool received = each->received_;
        const bool blocks_queue =
            received ? std::min(quiet, now - last_answer_[each->lane_]) >= kSlowModelTime
                     : quiet >= kSlowSenderTime;
        if (waiting_ > 0 && blocks_queue) DropClaim(*each);
        if (memory_is_short && !received && quiet >= kStallTime && !each->stalled_.exchange(true)) {
          changed.push_back(each);
        }
      }
    }
    if (waiting_ > 0) DropClaimsOfQueuedRequests();
    Admit(changed);
    for (const Transfer* each : changed) notifications.push_back(each->notify_);
  }
  for (const Notify& notify : notifications) notify();
}

void TransferGate::Admit(std::vector<Transfer*>& admitted) {
  for (const int lane : {kSmallLane, kLargeLane}) {
    while (waiting_ > 0) {
      Transfer* next = NextInLane(lane);
      if (next == nullptr || !Fits(*next)) break;
      --waiting_;
      claimed_bytes_[lane] += next->bytes_;
      next->has_claim_ = true;
      next->last_progress_ = Clock::now();
      next->has_turn_ = true;
      admitted.push_back(next);
    }
  }
}

// The oldest request of the connection that has the least memory claimed.
TransferGate::Transfer* TransferGate::NextInLane(int lane) const {
  absl::flat_hash_map<std::string_view, int64_t> claimed;
  if (waiting_ > 1) {
    for (const Transfer* each : requests_) {
      if (each->has_claim_) claimed[each->client_] += each->bytes_;
    }
  }
  Transfer* next = nullptr;
  int64_t least = 0;
  for (Transfer* each : requests_) {
    if (each->has_turn_ || each->lane_ != lane) continue;
    // Back pressure for a client that does not read its replies.
    if (UnsentBytesOf(each->client_) > MemoryBudget() / 8) continue;
    const int64_t bytes = claimed[each->client_];
    if (next == nullptr || bytes < least) std::tie(next, least) = std::pair(each, bytes);
  }
  return next;
}

bool TransferGate::Fits(const Transfer& request) const {
  const int64_t budget = MemoryBudget();
  const int64_t free = ObtainableMemory();
  const int64_t claimed = claimed_bytes_[request.lane_];
  const bool is_small = request.lane_ == kSmallLane;
  const int64_t in_transit = BytesInTransit();
  if (in_transit > (is_small ? budget / 4 * 3 : budget / 2)) return false;
  // Memory that admitted requests have already allocated counts twice here, which errs on the safe
  // side.
  if (claimed + request.bytes_ <= (is_small ? std::min(budget / 8, free / 2) : free / 4 * 3))
    return true;
  // Waiting is pointless unless another transfer will free memory. So admit the request: the
  // estimate may be too high, and if it is not, the request is refused when it reserves memory.
  return claimed == 0 && (is_small || request.overdue_ || in_transit <= budget / 16);
}

int64_t TransferGate::BytesInTransit() const {
  int64_t bytes = unsent_bytes_;
  for (const Transfer* each : requests_) {
    if (!each->received_) bytes += each->moved_bytes_;
  }
  return bytes;
}

int64_t TransferGate::UnsentBytesOf(std::string_view client) const {
  const auto found = unsent_by_client_.find(client);
  return found == unsent_by_client_.end() ? 0 : found->second;
}

void TransferGate::DropClaim(Transfer& request) {
  if (std::exchange(request.has_claim_, false)) claimed_bytes_[request.lane_] -= request.bytes_;
}

}  // namespace onnxd
