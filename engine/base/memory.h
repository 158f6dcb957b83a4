// The process's memory budget, and the aligned blocks that are counted against it. Weights, arenas
// and outputs are all such blocks, so what would not fit is refused before it is allocated.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"

namespace onnxd {

inline constexpr int64_t kAlignment = 64;

constexpr int64_t CeilDiv(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t RoundUp(int64_t value, int64_t step) { return CeilDiv(value, step) * step; }

// There is one budget, since the limit that it guards (the cgroup's) belongs to the process.
// It starts at nine tenths of AvailableMemory(). All of this is thread-safe.
void SetMemoryBudget(int64_t bytes);
int64_t MemoryBudget();
int64_t MemoryInUse();

// Counts memory against the budget for as long as it lives.
class Reservation {
 public:
  // RESOURCE_EXHAUSTED, naming the setting, if `bytes` more would not fit.
  static absl::StatusOr<Reservation> Make(int64_t bytes);

  Reservation() = default;
  Reservation(Reservation&& other) noexcept : bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Reservation();

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

// Memory that can be freed at any time, such as idle arenas. Reservation::Make frees as much of it
// as it needs, but frees nothing if even all of it would not be enough. The callbacks run under a
// process-wide mutex, so they must not reserve memory, nor create or destroy a Reclaimable.
class Reclaimable {
 public:
  // What is cheap to make again is freed first.
  enum class Cost : uint8_t { kLow, kHigh };

  // `held` tells how many bytes could be freed now. `release` frees at least the requested bytes,
  // or everything if it holds less.
  Reclaimable(Cost cost, std::function<int64_t()> held, std::function<void(int64_t)> release);
  // For memory of unknown size, which is freed all at once.
  Reclaimable(void (*release)(void*), void* owner);
  Reclaimable(const Reclaimable&) = delete;
  Reclaimable& operator=(const Reclaimable&) = delete;
  ~Reclaimable();

  int64_t held() const { return held_(); }
  void Release(int64_t bytes = INT64_MAX) const { release_(bytes); }

 private:
  Cost cost_;
  std::function<int64_t()> held_;
  std::function<void(int64_t)> release_;
};

// Uninitialized memory, aligned to kAlignment. Copies share it.
class Buffer {
 public:
  static absl::StatusOr<Buffer> Allocate(int64_t bytes);

  template <typename T = std::byte>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }
  int64_t size() const { return size_; }
  const std::shared_ptr<void>& owner() const { return memory_; }

 private:
  std::shared_ptr<void> memory_;
  int64_t size_ = 0;
};

// Large blocks that a run has freed, kept for its next Buffers. malloc would hand them back to the
// system, and every page would then fault again. They count against the budget, and are freed
// before a reservation on their thread fails.
class SpareBlocks {
 public:
  SpareBlocks();
  ~SpareBlocks();

  int64_t bytes() const;

  // While a Use is alive, this thread's Buffers are allocated from `spares` and returned there. A
  // nested Use has no effect.
  class Use {
   public:
    explicit Use(SpareBlocks& spares);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   private:
    bool outermost_;
  };

  struct FreeList;
  using Shelf = FreeList;  // The name in earlier releases.

 private:
  std::unique_ptr<FreeList> free_list_;
};

}  // namespace onnxd
