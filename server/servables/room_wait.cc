#include "server/servables/room_wait.h"

#include <utility>

#include "absl/synchronization/mutex.h"

namespace onnxd {
namespace {

// Keeps the maker alive while it is called.
constinit absl::Mutex room_maker_mutex(absl::kConstInit);
std::atomic<RoomMaker*> room_maker = nullptr;

}  // namespace

void SetRoomMaker(RoomMaker* maker) {
  const absl::MutexLock lock(room_maker_mutex);
  room_maker = maker;
}

bool HasRoomMaker() { return room_maker != nullptr; }

bool RoomWait::ShouldRetry(const ModelStats& version) {
  if (room_ != nullptr) return !std::exchange(tried_with_room_, room_->made);
  const absl::MutexLock lock(room_maker_mutex);
  if (RoomMaker* const maker = room_maker) room_ = maker->MakeRoom(version);
  return room_ != nullptr;
}

}  // namespace onnxd
