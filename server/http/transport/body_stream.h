// The body of a response that is sent while it is still being written.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"

namespace onnxd {

// A route writes, and the connection takes. Unsent bytes count against the memory budget. All
// methods are thread-safe, and none waits.
class BodyStream {
 public:
  // For the route. Nothing may be written after the bytes that are `last`.
  void Write(std::string_view bytes, bool last);
  // True while the client is far behind, or the budget has no space for the unsent bytes. Write
  // never fails, so the writer must pause until this is false.
  bool Congested() const;

  // For the connection. `on_write` is called after each Write, under the stream's lock.
  void Watch(std::function<void()> on_write);
  struct Batch {
    std::string bytes;
    bool last = false;
  };
  // Gives what has been written since the previous call. The previous batch must have been sent.
  Batch Take();
  int64_t unsent_bytes() const;
  // Drops the watcher, the unsent bytes and all that is written later.
  void Close();

  // The first Close calls `on_close` with the bytes taken, and whether the last was among them.
  void OnClose(std::function<void(int64_t, bool)> on_close);

 private:
  int64_t Unsent() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return taken_bytes_ + std::ssize(waiting_.bytes);
  }
  void UpdateReservation() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  Batch waiting_ ABSL_GUARDED_BY(mutex_);
  int64_t taken_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  Reservation memory_ ABSL_GUARDED_BY(mutex_);
  std::function<void()> on_write_ ABSL_GUARDED_BY(mutex_);
  std::function<void(int64_t, bool)> on_close_ ABSL_GUARDED_BY(mutex_);
  int64_t total_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool took_last_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace onnxd
