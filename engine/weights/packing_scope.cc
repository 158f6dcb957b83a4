#include "engine/weights/packing_scope.h"

#include <functional>
#include <utility>

#include "engine/weights/shared_weights.h"

namespace onnxd {
namespace {

thread_local PackingScope* active_scope = nullptr;

}  // namespace

PackingScope::PackingScope(Parallel& threads, Precision precision)
    : threads_(threads), precision_(precision), outer_(std::exchange(active_scope, this)) {}

PackingScope::~PackingScope() { active_scope = outer_; }

bool PackingScope::IsActive() { return active_scope != nullptr; }

Parallel& PackingScope::Threads() {
  static Serial serial;
  return IsActive() ? active_scope->threads_ : serial;
}

Precision PackingScope::WantedPrecision() {
  return IsActive() ? active_scope->precision_ : Precision::kFloat32;
}

absl::Status PackingScope::CheckInterrupt() {
  return Threads().Interrupted() ? absl::CancelledError("the load was cancelled")
                                 : absl::OkStatus();
}

bool PackingScope::Track(Tensor& constant) {
  if (!constant.owns_elements() || constant.byte_size() < kMinSharedBytes) return false;
  Source& source = sources_[constant.data()];
  std::shared_ptr<const Tensor> owner = source.tensor.lock();
  const bool was_tracked = owner != nullptr;
  if (!was_tracked) {
    owner = std::make_shared<Tensor>(constant);
    source = {.tensor = owner};
  }
  constant = Tensor::Borrow(constant.dtype(), constant.shape(), constant.data(), std::move(owner));
  return was_tracked;
}

std::any* PackingScope::Find(Key key) {
  if (!IsActive()) return nullptr;
  const void* const address = std::get<const void*>(key);
  const auto after = active_scope->sources_.upper_bound(address);
  if (after == active_scope->sources_.begin()) return nullptr;
  Source& source = std::prev(after)->second;
  const std::shared_ptr<const Tensor> tensor = source.tensor.lock();
  if (tensor == nullptr || !std::less<const void*>()(address, tensor->data() + tensor->byte_size()))
    return nullptr;
  return &source.packed[std::move(key)];
}

}  // namespace onnxd
