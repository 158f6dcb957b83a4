#pragma once

#include <map>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/api/worker_pool.h"
#include "server/lifecycle/model_version.h"
#include "server/servables/room_wait.h"

namespace onnxd {

class Registry;

// Makes room through the Residency, which drains and evicts the other versions and holds back
// loads. It is the process's RoomMaker for as long as it lives.
class EvictingRoomMaker final : public RoomMaker {
 public:
  // `registry` loads on demand, and must outlive this object.
  explicit EvictingRoomMaker(Registry& registry) : registry_(registry) { SetRoomMaker(this); }
  ~EvictingRoomMaker() { SetRoomMaker(nullptr); }

  std::shared_ptr<Room> MakeRoom(const ModelStats& version) override;

 private:
  void Evict(Room& room);
  bool IsWaiting(const ModelStats* version);

  Registry& registry_;
  absl::Mutex mutex_;
  // The requests to one version share a room. The keys are only compared.
  std::map<const ModelStats*, std::weak_ptr<Room>> rooms_ ABSL_GUARDED_BY(mutex_);
  WorkerPool threads_{16};
};

}  // namespace onnxd
