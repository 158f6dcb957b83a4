#include "server/processors/text/base/work_budget.h"

#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd::tokenizing {
namespace {

// Published tokenizers take under 100 steps a byte.
constexpr int64_t kStepsPerByte = 1000;
constexpr int64_t kStepsBetweenChecks = 1 << 16;
// NFKD makes U+FDFA 11 times as long, and the byte-level alphabet doubles that.
constexpr size_t kMaxGrowth = 32;
// Both limits treat a text as this much longer, for what a tokenizer adds to every text.
constexpr size_t kFixedBytes = 1024;
// Positions in a text are 32-bit numbers.
constexpr size_t kMaxTextBytes = 1 << 30;

}  // namespace

WorkBudget::WorkBudget(size_t text_bytes, const RunControl& control)
    : control_(control),
      max_text_bytes_(std::min(kMaxGrowth * (text_bytes + kFixedBytes), kMaxTextBytes)),
      steps_left_(kStepsPerByte * static_cast<int64_t>(text_bytes + kFixedBytes)),
      until_check_(kStepsBetweenChecks) {}

bool WorkBudget::Check() {
  if (!ok()) return false;
  steps_left_ -= kStepsBetweenChecks - until_check_;
  until_check_ = kStepsBetweenChecks;
  Fail(steps_left_ >= 0
           ? control_.Check()
           : Invalid("the tokenizer takes more than %d steps for each byte of this text",
                     kStepsPerByte));
  return ok();
}

bool WorkBudget::AllowsText(size_t bytes) {
  if (bytes > max_text_bytes_) {
    Fail(Invalid("the tokenizer expands this text to more than %s", HumanBytes(max_text_bytes_)));
  }
  return ok();
}

bool WorkBudget::Reserve(size_t bytes) {
  if (!ok()) return false;
  if (bytes <= spare_bytes_) {
    spare_bytes_ -= bytes;
    return true;
  }
  spare_bytes_ += kUncountedBytes;
  return Take(bytes + kUncountedBytes, memory_.emplace_back());
}

bool WorkBudget::Take(size_t bytes, Reservation& holder) {
  absl::StatusOr<Reservation> reservation = Reservation::Make(static_cast<int64_t>(bytes));
  Fail(reservation.status());
  if (reservation.ok()) holder = *std::move(reservation);
  return ok();
}

void WorkBudget::Fail(const absl::Status& status) {
  status_.Update(status);
  if (!ok()) until_check_ = -1;
}

}  // namespace onnxd::tokenizing
