#include "server/grpc/recorded_calls.h"

#include <grpcpp/support/server_interceptor.h>

#include <vector>

#include "server/grpc/router.h"
#include "server/metrics/call_record.h"

namespace onnxd {

namespace hooks = grpc::experimental;

class RecordedCalls::Interceptor final : public hooks::Interceptor {
 public:
  Interceptor(RecordedCalls& calls, CallObserver& observer, hooks::ServerRpcInfo& call)
      : calls_(calls),
        context_(call.server_context()),
        record_(std::make_shared<CallRecord>(
            observer, CallRecord::Start{.peer = PeerOf(*context_),
                                        .route = call.method(),
                                        .request_id = HeaderOf(*context_, "x-request-id"),
                                        .traceparent = HeaderOf(*context_, "traceparent"),
                                        .tracestate = HeaderOf(*context_, "tracestate")})) {
    const absl::MutexLock lock(calls_.mutex_);
    calls_.records_[context_] = record_;
  }

  // The context may have gone already, and another call may have its address.
  ~Interceptor() override {
    const absl::MutexLock lock(calls_.mutex_);
    const auto found = calls_.records_.find(context_);
    if (found != calls_.records_.end() && found->second == record_) calls_.records_.erase(found);
  }

  void Intercept(hooks::InterceptorBatchMethods* batch) override {
    using enum hooks::InterceptionHookPoints;
    // Every method is registered as raw, so its messages are ByteBuffers.
    if (batch->QueryInterceptionHookPoint(POST_RECV_MESSAGE)) {
      record_->AddBytes(LengthOf(static_cast<grpc::ByteBuffer*>(batch->GetRecvMessage())), 0);
    }
    if (batch->QueryInterceptionHookPoint(PRE_SEND_MESSAGE)) {
      record_->AddBytes(0, LengthOf(batch->GetSerializedSendMessage()));
    }
    if (batch->QueryInterceptionHookPoint(PRE_SEND_STATUS)) {
      const grpc::Status status = batch->GetSendStatus();
      const auto code = static_cast<absl::StatusCode>(status.error_code());
      batch->GetSendTrailingMetadata()->emplace("x-request-id", record_->RequestIdHeader());
      record_->End(absl::StatusCodeToString(code), status.error_message());
    }
    batch->Proceed();
  }

 private:
  static int64_t LengthOf(const grpc::ByteBuffer* bytes) {
    return bytes == nullptr ? 0 : static_cast<int64_t>(bytes->Length());
  }

  RecordedCalls& calls_;
  const grpc::ServerContextBase* const context_;
  const std::shared_ptr<CallRecord> record_;
};

class RecordedCalls::Factory final : public hooks::ServerInterceptorFactoryInterface {
 public:
  Factory(RecordedCalls& calls, CallObserver& observer) : calls_(calls), observer_(observer) {}

  hooks::Interceptor* CreateServerInterceptor(hooks::ServerRpcInfo* call) override {
    return new Interceptor(calls_, observer_, *call);
  }

 private:
  RecordedCalls& calls_;
  CallObserver& observer_;
};

void RecordedCalls::Install(CallObserver& observer, grpc::ServerBuilder& builder) {
  std::vector<std::unique_ptr<hooks::ServerInterceptorFactoryInterface>> factories;
  factories.push_back(std::make_unique<Factory>(*this, observer));
  builder.experimental().SetInterceptorCreators(std::move(factories));
  installed_ = true;
}

std::shared_ptr<CallRecord> RecordedCalls::Find(const grpc::ServerContextBase& context) const {
  if (!installed_) return nullptr;
  const absl::MutexLock lock(mutex_);
  const auto found = records_.find(&context);
  return found == records_.end() ? nullptr : found->second;
}

}  // namespace onnxd
