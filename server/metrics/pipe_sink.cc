#include "server/metrics/pipe_sink.h"

#include <poll.h>
#include <spdlog/pattern_formatter.h>
#include <unistd.h>

#include <cerrno>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

constexpr size_t kMaxQueuedBytes = 1 << 20;
constexpr absl::Duration kMaxFlushTime = absl::Milliseconds(200);

// Gives up if the reader has gone.
void WriteAll(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = descriptor, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

class PipeSink final : public spdlog::sinks::sink {
 public:
  explicit PipeSink(int descriptor)
      : descriptor_(descriptor),
        colored_(spdlog::details::os::is_color_terminal() && isatty(descriptor) == 1) {}

  void log(const spdlog::details::log_msg& message) override {
    const absl::MutexLock lock(mutex_);
    if (queued_.size() < kMaxQueuedBytes) return Append(message);
    ++dropped_;
  }

  void flush() override {
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(this, &PipeSink::IsFlushed), kMaxFlushTime);
  }

  void set_pattern(const std::string& pattern) override {
    set_formatter(std::make_unique<spdlog::pattern_formatter>(pattern));
  }

  void set_formatter(std::unique_ptr<spdlog::formatter> formatter) override {
    const absl::MutexLock lock(mutex_);
    formatter_ = std::move(formatter);
  }

  [[noreturn]] void WriteForever() {
    while (true) {
      std::string lines;
      {
        const absl::MutexLock lock(mutex_);
        writing_ = false;
        mutex_.Await(absl::Condition(this, &PipeSink::HasLines));
        writing_ = true;
        if (const int64_t dropped = std::exchange(dropped_, 0); dropped > 0) {
          const std::string text = absl::StrCat("dropped ", Counted(dropped, "log line"),
                                                ", since nothing was reading them");
          Append({"", spdlog::level::warn, text});
        }
        lines.swap(queued_);
      }
      WriteAll(descriptor_, lines);
    }
  }

 private:
  void Append(const spdlog::details::log_msg& message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    spdlog::memory_buf_t formatted;
    formatter_->format(message, formatted);
    const std::string_view line(formatted.data(), formatted.size());
    const size_t start = message.color_range_start;
    const size_t end = message.color_range_end;
    if (!colored_ || start == end || message.level < spdlog::level::warn) {
      queued_ += line;
      return;
    }
    absl::StrAppend(&queued_, line.substr(0, start),
                    message.level == spdlog::level::warn ? "\33[1;33m" : "\33[1;31m",
                    line.substr(start, end - start), "\33[m", line.substr(end));
  }

  bool HasLines() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !queued_.empty(); }
  bool IsFlushed() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return queued_.empty() && !writing_; }

  const int descriptor_;
  const bool colored_;
  absl::Mutex mutex_;
  std::unique_ptr<spdlog::formatter> formatter_ ABSL_GUARDED_BY(mutex_) =
      std::make_unique<spdlog::pattern_formatter>();
  std::string queued_ ABSL_GUARDED_BY(mutex_);
  int64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::shared_ptr<spdlog::sinks::sink> NewPipeSink(int descriptor) {
  const auto sink = std::make_shared<PipeSink>(descriptor);
  // The thread is never joined, since a stalled reader would then keep the process from ending.
  std::thread([sink] { sink->WriteForever(); }).detach();
  return sink;
}

}  // namespace onnxd
