#include "server/http/transport/body_stream.h"

#include <utility>

#include "server/api/inference.h"

namespace onnxd {

void BodyStream::Write(std::string_view bytes, bool last) {
  const absl::MutexLock lock(mutex_);
  if (closed_) return;
  waiting_.bytes += bytes;
  waiting_.last = last;
  UpdateReservation();
  if (on_write_) on_write_();
}

bool BodyStream::Congested() const {
  const absl::MutexLock lock(mutex_);
  return Unsent() > PieceSink::kMaxUnsentBytes || Unsent() > memory_.bytes();
}

void BodyStream::Watch(std::function<void()> on_write) {
  const absl::MutexLock lock(mutex_);
  on_write_ = std::move(on_write);
}

BodyStream::Batch BodyStream::Take() {
  const absl::MutexLock lock(mutex_);
  Batch batch = std::exchange(waiting_, {});
  taken_bytes_ = std::ssize(batch.bytes);
  total_bytes_ += taken_bytes_;
  took_last_ = batch.last;
  UpdateReservation();
  return batch;
}

int64_t BodyStream::unsent_bytes() const {
  const absl::MutexLock lock(mutex_);
  return Unsent();
}

void BodyStream::Close() {
  const absl::MutexLock lock(mutex_);
  closed_ = true;
  on_write_ = nullptr;
  std::string().swap(waiting_.bytes);
  taken_bytes_ = 0;
  memory_ = {};
  if (on_close_) std::exchange(on_close_, nullptr)(total_bytes_, took_last_);
}

void BodyStream::OnClose(std::function<void(int64_t, bool)> on_close) {
  const absl::MutexLock lock(mutex_);
  on_close_ = std::move(on_close);
}

void BodyStream::UpdateReservation() {
  constexpr int64_t kStepBytes = 8 << 10;
  // A string that has grown may take twice its size.
  const int64_t needed = RoundUp(2 * Unsent(), kStepBytes);
  if (needed == memory_.bytes()) return;
  memory_ = {};
  memory_ = Reservation::Make(needed).value_or(Reservation());
}

}  // namespace onnxd
