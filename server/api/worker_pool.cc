#include "server/api/worker_pool.h"

#include <system_error>
#include <utility>

namespace onnxd {

WorkerPool::~WorkerPool() {
  // Joined after the lock is released.
  std::vector<std::jthread> threads;
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
  threads.swap(threads_);
}

void WorkerPool::Run(absl::AnyInvocable<void()> task) {
  absl::ReleasableMutexLock lock(mutex_);
  if (!stopping_ && std::ssize(tasks_) >= idle_threads_ && std::ssize(threads_) < max_threads_) {
    try {
      threads_.emplace_back(&WorkerPool::Work, this);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
  }
  if (!threads_.empty()) return tasks_.push_back(std::move(task));
  lock.Release();
  task();
}

void WorkerPool::Work() {
  while (true) {
    absl::AnyInvocable<void()> task;
    {
      const absl::MutexLock lock(mutex_);
      ++idle_threads_;
      mutex_.Await(absl::Condition(this, &WorkerPool::HasWork));
      --idle_threads_;
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    task();
  }
}

}  // namespace onnxd
