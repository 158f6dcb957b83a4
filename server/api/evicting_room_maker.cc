#include "server/api/evicting_room_maker.h"

#include <chrono>
#include <thread>

#include "server/lifecycle/registry.h"
#include "server/lifecycle/residency.h"

namespace onnxd {
namespace {

// Shorter than a load's wait, since whatever keeps another version busy may be waiting for this
// one.
constexpr std::chrono::seconds kMaxRoomWait{30};
// The time that the requests get to take the memory, before loads may.
constexpr std::chrono::seconds kRoomKeptTime{1};

}  // namespace

std::shared_ptr<Room> EvictingRoomMaker::MakeRoom(const ModelStats& version) {
  const absl::MutexLock lock(mutex_);
  std::erase_if(rooms_, [](const auto& each) { return each.second.expired(); });
  std::shared_ptr<Room> wanted = rooms_[&version].lock();
  if (wanted != nullptr && !wanted->made) return wanted;
  const auto room = std::make_shared<Room>();
  wanted.reset(room.get(), [room](Room*) { room->unwanted = true; });
  rooms_[&version] = wanted;
  threads_.Run([this, room] { Evict(*room); });
  return wanted;
}

bool EvictingRoomMaker::IsWaiting(const ModelStats* version) {
  const absl::MutexLock lock(mutex_);
  const auto found = rooms_.find(version);
  return found != rooms_.end() && !found->second.expired();
}

void EvictingRoomMaker::Evict(Room& room) {
  using Clock = RunControl::Clock;
  Residency* residency = nullptr;
  // It spares all that wait for room by now, so two of them never wait for each other.
  std::vector<ModelVersionPtr> spared;
  for (const ModelVersionPtr& found : registry_.Loaded()) {
    if (found->slot == nullptr || !IsWaiting(found->stats.get())) continue;
    residency = &found->slot->residency();
    if (ModelVersionPtr version = found->slot->Use(/*even_if_draining=*/true)) {
      spared.push_back(std::move(version));
    }
  }
  if (residency != nullptr) {
    residency->RunAlone(spared, {Clock::now() + kMaxRoomWait, &room.unwanted}, [&] {
      room.made = true;
      for (const auto end = Clock::now() + kRoomKeptTime; !room.unwanted && Clock::now() < end;) {
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      }
    });
  }
  room.made = true;
}

}  // namespace onnxd
