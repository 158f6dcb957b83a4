#include "engine/runtime/frame.h"

#include <algorithm>

namespace onnxd {

absl::StatusOr<std::vector<Value>> Frame::Run(const Plan& plan, std::span<Value> inputs,
                                              const RunEnvironment& environment, Profile* profile) {
  ASSIGN_OR_RETURN(const std::span<std::byte> arena, FitArena(plan.arena_bytes));
  const SpareBlocks::Use use(spares_);
  runner_.Start(plan, inputs, arena);
  return runner_.Finish(runner_.Run(plan.steps, environment, profile), environment.control);
}

absl::StatusOr<std::span<std::byte>> Frame::FitArena(int64_t bytes) {
  // One outsized request should not pin its arena for good.
  constexpr int64_t kAlwaysKept = 64 << 20;
  if (bytes > arena_.size() ||
      arena_.size() > std::max(kAlwaysKept, 8 * std::min(bytes, kMaxElements))) {
    arena_ = Buffer();
    absl::StatusOr<Buffer> arena = Buffer::Allocate(bytes);
    if (!arena.ok()) return At("the activations", arena.status());
    arena_ = *std::move(arena);
  }
  return std::span(arena_.data(), static_cast<size_t>(arena_.size()));
}

}  // namespace onnxd
