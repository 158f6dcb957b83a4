#include "server/lifecycle/residency.h"

#include <algorithm>
#include <map>

#include "absl/time/time.h"
#include "engine/base/memory.h"
#include "server/common/allocator.h"

namespace onnxd {
namespace {

using namespace std::chrono_literals;

// Later claims may pass one that has come no closer to its memory for this long.
constexpr auto kStuckTime = 250ms;
// A drain that frees nothing ends, so that the requests behind it are served. The next is twice
// as long, so that even the longest requests get to end within one.
constexpr auto kFirstDrainTime = 250ms;
// Memory that is held for this long may never be freed, so the load goes ahead without it.
constexpr auto kMaxWait = 10min;

RunControl WithMaxWait(RunControl control) {
  control.deadline = std::min(control.deadline, RunControl::Clock::now() + kMaxWait);
  return control;
}

int64_t FreeBytes() { return MemoryBudget() - MemoryInUse(); }

// What idle versions should leave free: some for runs and requests, and as much as the process
// holds outside the budget, such as its code.
int64_t Headroom() {
  const int64_t budget = MemoryBudget();
  return std::clamp(ResidentMemory() - MemoryInUse(), budget / 16, budget / 4);
}

}  // namespace

// The busy versions that one claim keeps from taking new requests.
class Residency::Drain {
 public:
  Drain() = default;
  Drain(const Drain&) = delete;
  Drain& operator=(const Drain&) = delete;
  ~Drain() { End(); }

  // Drains enough of `busy` to free `shortfall` bytes: those that have been tried least, and of
  // those the largest, so that few models' requests wait. Returns whether a new drain has begun.
  bool Cover(int64_t shortfall, std::vector<Busy> busy, Clock::time_point now) {
    if (!draining_.empty() && now >= ends_at_) {
      End();
      time_ *= 2;
      return false;
    }
    const bool is_new = draining_.empty();
    if (is_new) ends_at_ = now + time_;
    const auto order = [&](const Busy& each) {
      return std::tuple(!IsDraining(each.slot), tries_[each.slot.get()], -each.bytes);
    };
    std::erase_if(busy, [](const Busy& each) { return each.slot == nullptr; });
    std::ranges::sort(busy, {}, order);
    for (const auto& [slot, bytes] : busy) {
      if (shortfall <= 0) break;
      shortfall -= bytes;
      if (IsDraining(slot)) continue;
      slot->SetDraining(true);
      ++tries_[slot.get()];
      draining_.push_back(slot);
    }
    return is_new && !draining_.empty();
  }

 private:
  bool IsDraining(const std::shared_ptr<VersionSlot>& slot) const {
    return std::ranges::count(draining_, slot) > 0;
  }

  void End() {
    for (const auto& slot : draining_) slot->SetDraining(false);
    draining_.clear();
  }

  std::vector<std::shared_ptr<VersionSlot>> draining_;
  std::map<const VersionSlot*, int> tries_;
  Clock::duration time_ = kFirstDrainTime;
  Clock::time_point ends_at_;
};

std::shared_ptr<Residency> Residency::Create(int max_loads) {
  auto residency = std::make_shared<Residency>(max_loads);
  SetEvictor(residency);
  return residency;
}

void Residency::Load(int64_t bytes, std::span<const ModelVersionPtr> held,
                     const RunControl& control, absl::FunctionRef<Attempt()> load) {
  const int64_t budget = MemoryBudget();
  // A load also holds the originals of the weights that it is packing.
  int64_t claim = std::min(bytes + bytes / 4, budget);
  const RunControl wait = WithMaxWait(control);
  while (true) {
    const bool alone = Claim(claim, held, wait);
    const Attempt attempt = load();
    if (attempt.servable != nullptr) {
      const absl::MutexLock lock(mutex_);
      residents_.push_back(
          {.servable = attempt.servable, .bytes = attempt.servable->resident_bytes()});
    }
    Release(claim);
    if (!attempt.lacked_memory || wait.Interrupted() || (alone && claim == budget)) return;
    claim = alone ? budget : std::clamp(2 * claim, budget / 16, budget);
  }
}

std::shared_ptr<VersionSlot> Residency::Keep(ModelVersionPtr version) {
  const std::shared_ptr<Servable> servable = version->servable;
  auto slot =
      std::make_shared<VersionSlot>(*this, VersionSlot::Knowledge::kDescribed, std::move(version));
  const absl::MutexLock lock(mutex_);
  for (Resident& resident : residents_) {
    if (!resident.servable.owner_before(servable) && !servable.owner_before(resident.servable)) {
      resident.slot = slot;
    }
  }
  return slot;
}

void Residency::RunAlone(std::span<const ModelVersionPtr> held, const RunControl& control,
                         absl::FunctionRef<void()> run) {
  const int64_t budget = MemoryBudget();
  const RunControl wait = WithMaxWait(control);
  while (!Claim(budget, held, wait)) Release(budget);
  run();
  Release(budget);
}

bool Residency::Claim(int64_t bytes, std::span<const ModelVersionPtr> held,
                      const RunControl& control) {
  // Outlives the eviction, so that what it has made idle stays so.
  Drain drain;
  bool gave_up = false;
  int64_t all_claims = 0;
  {
    const absl::MutexLock lock(mutex_);
    const auto place = waiting_.insert(waiting_.end(), bytes);
    int64_t least_from_busy = INT64_MAX;
    while (true) {
      const Clock::time_point now = Clock::now();
      gave_up = control.Interrupted();
      if (gave_up) break;
      const bool first = place == waiting_.begin();
      if (claims_ < max_loads_ && (first || now >= in_order_until_)) {
        Survey others = SurveyOthers(held);
        int64_t shortfall = claimed_bytes_ + bytes - FreeBytes() - others.idle_bytes;
        // Busy versions give up their idle arenas and caches without being drained.
        if (shortfall > 0) shortfall -= ReclaimableMemory();
        if (shortfall <= 0 || (claims_ == 0 && others.busy.empty())) break;
        if (first) {
          // The other claims end by themselves. The rest must come from busy versions.
          const int64_t from_busy = others.busy.empty() ? 0 : shortfall - claimed_bytes_;
          const bool new_drain = drain.Cover(from_busy, std::move(others.busy), now);
          if (new_drain || from_busy <= 0 || from_busy < least_from_busy) {
            in_order_until_ = now + kStuckTime;
          }
          least_from_busy = std::min(least_from_busy, from_busy);
        }
      }
      // Nothing signals the end of a request, since that would cost every request a lock.
      claims_changed_.WaitWithTimeout(&mutex_, absl::Milliseconds(first ? 2 : 50));
    }
    waiting_.erase(place);
    ++claims_;
    all_claims = claimed_bytes_ += bytes;
    claims_changed_.SignalAll();
  }
  while (!control.Interrupted() && FreeBytes() < all_claims + Headroom() && EvictOne()) {
  }
  const absl::MutexLock lock(mutex_);
  const Survey left = SurveyOthers(held);
  return gave_up || (claims_ == 1 && left.busy.empty() && left.idle_bytes == 0);
}

void Residency::Release(int64_t bytes) {
  const absl::MutexLock lock(mutex_);
  --claims_;
  claimed_bytes_ -= bytes;
  claims_changed_.SignalAll();
}

Residency::Survey Residency::SurveyOthers(std::span<const ModelVersionPtr> held) {
  std::erase_if(residents_, [](const Resident& each) { return each.servable.expired(); });
  Survey survey;
  for (const Resident& resident : residents_) {
    const auto is_this = [&](const ModelVersionPtr& version) {
      return !resident.servable.owner_before(version->servable) &&
             !version->servable.owner_before(resident.servable);
    };
    if (std::ranges::any_of(held, is_this)) continue;
    std::shared_ptr<VersionSlot> slot = resident.slot.lock();
    if (slot != nullptr && slot->idle()) {
      survey.idle_bytes += resident.bytes;
    } else {
      survey.busy.push_back({std::move(slot), resident.bytes});
    }
  }
  return survey;
}

int64_t Residency::EvictableBytes() {
  const absl::MutexLock lock(mutex_);
  return SurveyOthers({}).idle_bytes;
}

bool Residency::EvictOne() {
  std::vector<std::pair<Clock::time_point, std::shared_ptr<VersionSlot>>> slots;
  {
    const absl::MutexLock lock(mutex_);
    for (const Resident& resident : residents_) {
      if (auto slot = resident.slot.lock()) slots.emplace_back(slot->last_used(), slot);
    }
  }
  std::ranges::sort(slots);
  return std::ranges::any_of(slots, [](const auto& each) { return each.second->Evict(); });
}

}  // namespace onnxd
