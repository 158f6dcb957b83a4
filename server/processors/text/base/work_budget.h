// Bounds the time and memory that one text may take, whatever the tokenizer's file asks for.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "engine/base/memory.h"
#include "engine/graph/run_context.h"

namespace onnxd::tokenizing {

// The first failure sticks, and every later request is denied. So inner loops need only stop when
// they get false, and the caller reads status() once at the end.
class WorkBudget {
 public:
  // `control` must outlive this.
  WorkBudget(size_t text_bytes, const RunControl& control);

  // Counts work, in steps that each look at about one byte. Also checks the deadline.
  bool Spend(size_t steps) {
    until_check_ -= static_cast<int64_t>(steps);
    return until_check_ >= 0 || Check();
  }

  // Whether rewriting may make the text this long.
  bool AllowsText(size_t bytes);

  // Counts memory against the process's budget until this is destroyed.
  bool Reserve(size_t bytes);
  // Like Reserve, but for memory that is freed sooner: it is counted while `holder` lives.
  bool Hold(size_t bytes, Reservation& holder) {
    return bytes <= kUncountedBytes ? ok() : Take(bytes, holder);
  }

  // push_back, which reserves memory before the vector grows.
  template <typename T>
  bool Push(std::vector<T>& items, const T& item) {
    if (items.size() == items.capacity()) {
      const size_t capacity = std::max<size_t>(64, 2 * items.size());
      if (!Reserve(capacity * sizeof(T))) return false;
      items.reserve(capacity);
    }
    items.push_back(item);
    return true;
  }

  void Fail(const absl::Status& status);
  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }

 private:
  // So that a sentence does not touch the counter that all threads share.
  static constexpr size_t kUncountedBytes = 16 << 10;

  bool Check();
  bool Take(size_t bytes, Reservation& holder);

  const RunControl& control_;
  size_t max_text_bytes_;
  int64_t steps_left_;
  int64_t until_check_;
  size_t spare_bytes_ = kUncountedBytes;
  absl::InlinedVector<Reservation, 4> memory_;
  absl::Status status_;
};

}  // namespace onnxd::tokenizing
