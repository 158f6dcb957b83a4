// grpc.health.v1.Health. The library's own service keeps a Watch open at shutdown, which delays the
// exit as if it were a request in progress.
#include <optional>

#include "grpc/health/v1/health.pb.h"
#include "server/grpc/router.h"

namespace onnxd {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using ServingStatus = HealthCheckResponse::ServingStatus;

bool IsKnownService(const HealthCheckRequest& request) {
  return request.service().empty() || request.service() == "inference.GRPCInferenceService";
}

ServingStatus StatusOf(const Api& api) {
  return api.Ready() ? HealthCheckResponse::SERVING : HealthCheckResponse::NOT_SERVING;
}

// Sends the status at once, and again whenever it changes.
class WatchStream final : public Stream {
 public:
  explicit WatchStream(Api& api) : api_(api) {}

  void Begin() override { StartRead(&request_); }

  void Tick() override {
    const absl::MutexLock lock(mutex_);
    Advance();
  }

  void Drain() override { End(absl::UnavailableError("the server is stopping")); }

 private:
  void OnReadDone(bool /*ok*/) override {
    HealthCheckRequest request;
    const absl::StatusOr<Reservation> memory = Parse(request_, request, kMaxProbeBytes);
    if (!memory.ok()) return End(memory.status());
    const absl::MutexLock lock(mutex_);
    is_known_ = IsKnownService(request);
    Advance();
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    writing_ = false;
    if (!ok) ending_ = absl::CancelledError();
    Advance();
  }

  void OnCancel() override { End(absl::CancelledError()); }

  void End(const absl::Status& status) {
    const absl::MutexLock lock(mutex_);
    ending_.Update(status);
    Advance();
  }

  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (finished_ || writing_) return;
    if (is_known_ && !absl::IsCancelled(ending_)) {
      const ServingStatus status =
          *is_known_ ? StatusOf(api_) : HealthCheckResponse::SERVICE_UNKNOWN;
      if (std::exchange(sent_, status) != status) {
        HealthCheckResponse response;
        response.set_status(status);
        response_ = *Serialize(response);
        writing_ = true;
        return StartWrite(&response_);
      }
    }
    finished_ = !ending_.ok();
    if (finished_) Finish(ToGrpc(ending_));
  }

  Api& api_;
  grpc::ByteBuffer request_;
  grpc::ByteBuffer response_;
  absl::Mutex mutex_;
  // Set once the request has arrived.
  std::optional<bool> is_known_ ABSL_GUARDED_BY(mutex_);
  ServingStatus sent_ ABSL_GUARDED_BY(mutex_) = HealthCheckResponse::UNKNOWN;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status ending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

void AddHealthService(Api& api, Router& router) {
  router.Add<HealthCheckRequest, HealthCheckResponse>(
      "/grpc.health.v1.Health/Check", Privilege::kNone, [&api](const Caller&, auto& in, auto& out) {
        out.set_status(StatusOf(api));
        return IsKnownService(in) ? absl::OkStatus() : absl::NotFoundError("service name unknown");
      });
  router.AddStream("/grpc.health.v1.Health/Watch", Privilege::kNone,
                   [&api](RpcCall&) { return std::make_shared<WatchStream>(api); });
}

}  // namespace onnxd
