// In on-demand mode, lets a request that cannot give up its version wait for busy models to be
// evicted. Such are streams, sequences and tables. Other requests let go, and are run again.
#pragma once

#include <atomic>
#include <memory>

namespace onnxd {

class ModelStats;

// The eviction of other models for the sake of one version. It ends when nobody holds this.
struct Room {
  // Set once they are gone, or the wait for that has been given up.
  std::atomic<bool> made = false;
  std::atomic<bool> unwanted = false;
};

class RoomMaker {
 public:
  // Starts to make room for the version with these statistics. Does not wait. Thread-safe.
  virtual std::shared_ptr<Room> MakeRoom(const ModelStats& version) = 0;

 protected:
  ~RoomMaker() = default;
};

// There is one for the process, as there is one budget. Null removes it.
void SetRoomMaker(RoomMaker* maker);
bool HasRoomMaker();

// The state of one request's wait.
class RoomWait {
 public:
  // Call when the request has lacked memory and used up the retries of a MemoryWait. True means
  // that it should be tried again: for as long as room is being made, and once after that.
  bool ShouldRetry(const ModelStats& version);

 private:
  std::shared_ptr<Room> room_;
  bool tried_with_room_ = false;
};

}  // namespace onnxd
