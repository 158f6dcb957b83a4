// Work that blocks, kept off the network's threads.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace onnxd {

// Thread-safe. Both calls give UNAVAILABLE, and drop what they were given, if too much is going on.
class Background {
 public:
  // Waits for every task.
  ~Background();

  // Runs `task` on a new thread.
  absl::Status Run(std::function<void()> task);

  // Calls `then` after a run of `task` that starts after this call. Calls with one key share runs.
  absl::Status RunShared(const std::string& key, std::function<void()> task,
                         std::function<void()> then);

 private:
  absl::Status StartThread(std::function<void()> task);
  void ServeWaiters(const std::string& key, const std::function<void()>& task);

  std::mutex mutex_;
  std::condition_variable ended_;
  int threads_ = 0;
  // Has a key for as long as a thread serves it.
  std::map<std::string, std::vector<std::function<void()>>> waiters_;
};

}  // namespace onnxd
