#pragma once

#include <utility>

#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/graph/run_context.h"
#include "server/common/json_writer.h"

namespace onnxd {

// JSON whose size is not known beforehand, and that counts against the memory budget as it grows.
class CountedJson : public JsonWriter {
 public:
  explicit CountedJson(const RunControl& control) : control_(control) {}

  // Call this after each item. It also stops a long reply that nobody waits for any more.
  absl::Status Count() {
    constexpr int64_t kStepBytes = 32 << 10;
    const int64_t size = std::ssize(text());
    if (size < next_check_ + kStepBytes) return absl::OkStatus();
    next_check_ = size;
    // While a string doubles, it takes three times its size.
    if (3 * size > memory_.bytes()) {
      memory_ = {};
      ASSIGN_OR_RETURN(memory_, Reservation::Make(4 * size));
    }
    return control_.Check();
  }

  // For whoever keeps the text.
  Reservation TakeMemory() { return std::move(memory_); }

 private:
  RunControl control_;
  Reservation memory_;
  int64_t next_check_ = 0;
};

}  // namespace onnxd
