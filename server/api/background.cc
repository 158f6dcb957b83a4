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
  const absl::MutexLock lock(mutex_);
  mutex_.Await(absl::Condition(this, &Background::IsIdle));
}

absl::Status Background::Run(std::function<void()> task) {
  const absl::MutexLock lock(mutex_);
  return StartThread(std::move(task));
}

absl::Status Background::RunShared(const std::string& key, std::function<void()> task,
                                   std::function<void()> then,
                                   std::optional<Clock::time_point> deadline) {
  const absl::MutexLock lock(mutex_);
  if (!waiters_.contains(key)) {
    RETURN_IF_ERROR(StartThread([this, key, task = std::move(task)] { ServeWaiters(key, task); }));
  }
  std::vector<Waiter>& waiters = waiters_[key];
  std::erase_if(waiters, [](const Waiter& waiter) { return *waiter == nullptr; });
  if (waiters.size() >= kMaxWaiters) return Busy();
  waiters.push_back(std::make_shared<std::function<void()>>(std::move(then)));
  if (deadline) deadlines_.emplace_back(*deadline, waiters.back());
  return absl::OkStatus();
}

void Background::Tick(Clock::time_point now) {
  std::vector<Waiter> late;
  {
    const absl::MutexLock lock(mutex_);
    for (; !deadlines_.empty() && deadlines_.front().first <= now; deadlines_.pop_front()) {
      late.push_back(deadlines_.front().second);
    }
  }
  for (const Waiter& waiter : late) CallOnce(waiter);
}

void Background::CallOnce(const Waiter& waiter) {
  std::function<void()> then;
  {
    const absl::MutexLock lock(mutex_);
    then.swap(*waiter);
  }
  if (then) then();
}

absl::Status Background::StartThread(std::function<void()> task) {
  if (threads_ >= kMaxThreads) return Busy();
  try {
    std::thread([this, task = std::move(task)]() mutable {
      std::exchange(task, nullptr)();
      const absl::MutexLock lock(mutex_);
      --threads_;
    }).detach();
  } catch (const std::system_error&) {
    return Busy();
  }
  ++threads_;
  return absl::OkStatus();
}

void Background::ServeWaiters(const std::string& key, const std::function<void()>& task) {
  while (true) {
    std::vector<Waiter> served;
    {
      const absl::MutexLock lock(mutex_);
      served.swap(waiters_[key]);
      if (served.empty()) {
        waiters_.erase(key);
        return;
      }
    }
    task();
    for (const Waiter& waiter : served) CallOnce(waiter);
  }
}

}  // namespace onnxd
