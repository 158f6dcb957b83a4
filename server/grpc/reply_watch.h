#pragma once

#include <spdlog/spdlog.h>

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "server/api/transfer_gate.h"
#include "server/grpc/router.h"

namespace onnxd {

// A connection can leave thousands of replies unread. Those up to this size take no more memory
// than their calls do, which FlowThrottle bounds.
inline constexpr int64_t kTrackedReplyBytes = 16 << 10;

// Lets the TransferGate cancel a call whose client does not read its replies.
class ReplyWatch : public std::enable_shared_from_this<ReplyWatch> {
 public:
  explicit ReplyWatch(grpc::CallbackServerContext& context)
      : peer_(PeerOf(context)), context_(&context) {}

  // The library does not say how much of a reply has been sent, so the reply is allowed one second
  // for each 10 MB that the client has to read, up to and including this reply.
  absl::StatusOr<std::unique_ptr<TransferGate::Transfer>> Track(TransferGate& gate, int64_t bytes,
                                                                int64_t bytes_ahead = 0) {
    return gate.Send(
        peer_, bytes, [self = shared_from_this()] { self->Cancel("memory is short"); },
        bytes_ahead);
  }

  // The context is about to be destroyed.
  void Detach() {
    const absl::MutexLock lock(mutex_);
    context_ = nullptr;
  }

  void Cancel(std::string_view reason) {
    const absl::MutexLock lock(mutex_);
    if (context_ == nullptr) return;
    spdlog::warn("gRPC client {} does not read its reply, and {}: cancelling its call", peer_,
                 reason);
    std::exchange(context_, nullptr)->TryCancel();
  }

 private:
  const std::string peer_;
  absl::Mutex mutex_;
  grpc::CallbackServerContext* context_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
