#include "server/lifecycle/version_slot.h"

#include <spdlog/spdlog.h>

#include <optional>

#include "engine/base/text.h"

namespace onnxd {
namespace {

class Description final : public Servable {
 public:
  explicit Description(const std::shared_ptr<Servable>& servable) : described_(servable) {
    if (servable == nullptr) return;
    signature_ = servable->signature();
    bytes_ = servable->resident_bytes();
    if (servable->task() != nullptr) task_ = *servable->task();
  }

  const ServingConfig& signature() const override { return signature_; }
  int64_t resident_bytes() const override { return described_.expired() ? 0 : bytes_; }
  const TaskInfo* task() const override { return task_ ? &*task_ : nullptr; }

  void Submit(InferRequest /*request*/, std::unique_ptr<ReplySink> sink) override {
    sink->Finish(absl::InternalError("the model was not loaded for this request"));
  }

 private:
  const std::weak_ptr<Servable> described_;
  ServingConfig signature_;
  int64_t bytes_ = 0;
  std::optional<TaskInfo> task_;
};

}  // namespace

bool VersionSlot::resident() const {
  const absl::MutexLock lock(mutex_);
  return version_ != nullptr;
}

bool VersionSlot::idle() const {
  const absl::MutexLock lock(mutex_);
  return IsIdle();
}

bool VersionSlot::IsIdle() const {
  return version_.use_count() == 1 && version_->servable.use_count() == 1;
}

ModelVersionPtr VersionSlot::Use(bool even_if_draining) {
  last_used_.store(Clock::now(), std::memory_order_relaxed);
  const absl::MutexLock lock(mutex_);
  return drain_changes_ % 2 == 0 || even_if_draining ? version_ : nullptr;
}

bool VersionSlot::Evict() {
  ModelVersionPtr evicted;
  {
    const absl::MutexLock lock(mutex_);
    if (!IsIdle()) return false;
    evicted.swap(version_);
  }
  spdlog::debug("model {} version {} is evicted", Quoted(evicted->name), evicted->version);
  return true;
}

void VersionSlot::SetDraining(bool draining) {
  const absl::MutexLock lock(mutex_);
  if ((drain_changes_ % 2 == 1) != draining) ++drain_changes_;
}

void VersionSlot::AwaitDrain() const {
  const absl::MutexLock lock(mutex_);
  const uint64_t end = drain_changes_ + drain_changes_ % 2;
  const auto ended = [&] {
    mutex_.AssertReaderHeld();
    return drain_changes_ >= end;
  };
  mutex_.Await(absl::Condition(&ended));
}

std::shared_ptr<Servable> DescriptionOf(const std::shared_ptr<Servable>& servable) {
  return std::make_shared<Description>(servable);
}

}  // namespace onnxd
