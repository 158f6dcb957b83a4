#include "server/api/background.h"

#include <thread>
#include <utility>

#include "engine/base/status.h"

namespace onnxd {
namespace {

constexpr int kMaxThreads = 64;
constexpr size_t kMaxWaiters = 1024;

absl::Status Busy() { return absl::UnavailableError("too many models are loading: try again"); }

}  // namespace

Background::~Background() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [this] { return threads_ == 0; });
}

absl::Status Background::Run(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  return StartThread(std::move(task));
}

absl::Status Background::RunShared(const std::string& key, std::function<void()> task,
                                   std::function<void()> then) {
  const std::lock_guard lock(mutex_);
  if (!waiters_.contains(key)) {
    RETURN_IF_ERROR(StartThread([this, key, task = std::move(task)] { ServeWaiters(key, task); }));
  }
  if (waiters_[key].size() >= kMaxWaiters) return Busy();
  waiters_[key].push_back(std::move(then));
  return absl::OkStatus();
}

absl::Status Background::StartThread(std::function<void()> task) {
  if (threads_ >= kMaxThreads) return Busy();
  try {
    std::thread([this, task = std::move(task)]() mutable {
      std::exchange(task, nullptr)();
      const std::lock_guard lock(mutex_);
      --threads_;
      ended_.notify_all();
    }).detach();
  } catch (const std::system_error&) {
    return Busy();
  }
  ++threads_;
  return absl::OkStatus();
}

void Background::ServeWaiters(const std::string& key, const std::function<void()>& task) {
  while (true) {
    std::vector<std::function<void()>> served;
    {
      const std::lock_guard lock(mutex_);
      served.swap(waiters_[key]);
      if (served.empty()) {
        waiters_.erase(key);
        return;
      }
    }
    task();
    for (const auto& then : served) then();
  }
}

}  // namespace onnxd
