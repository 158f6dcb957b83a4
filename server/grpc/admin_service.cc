// onnxd.v1.Admin: registers an RPC for each row of AdminVerbs().
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/api/admin.h"
#include "server/grpc/router.h"
#include "server/servables/graph/classification.h"

namespace onnxd {
namespace {

using grpc::ByteBuffer;

// UploadModel, and CheckModel, whose requests are the same but for the name.
class UploadStream final : public Stream {
 public:
  UploadStream(Api& api, const RpcCall& call, const AdminVerb& verb, int http_port)
      : api_(api),
        context_(call.context),
        caller_(call.caller),
        options_(call.options),
        verb_(verb),
        http_port_(http_port) {}

  void Begin() override {
    const absl::MutexLock lock(mutex_);
    Read();
  }

  void Tick() override {
    const std::chrono::milliseconds limit = options_.idle_timeout;
    const absl::MutexLock lock(mutex_);
    if (limit.count() == 0 || !receiving_ || Clock::now() - last_progress_ < limit) return;
    End(absl::DeadlineExceededError(
        absl::StrFormat("nothing came for %g s (--idle-timeout-seconds)",
                        limit / std::chrono::duration<double>(1))));
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    last_progress_ = Clock::now();
    StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    if (!receiving_) return;
    const absl::Status status = ok ? AppendChunk() : BeginCommit();
    if (!status.ok()) {
      End(status);
    } else if (ok) {
      Read();
    }
  }

  absl::Status AppendChunk() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    v1::UploadModelRequest request;
    ASSIGN_OR_RETURN(const Reservation memory,
                     Parse(incoming_, request, MaxMessageBytes(options_.max_request_bytes)));
    if (upload_ == nullptr) {
      total_bytes_ = request.total_bytes();
      with_example_ = request.example();
      ASSIGN_OR_RETURN(upload_,
                       api_.admin().BeginUpload(caller_, verb_, request.name(),
                                                request.canary_percent(), request.shadow()));
      RETURN_IF_ERROR(upload_->Announce(total_bytes_));
    }
    const v1::FileChunk& chunk = request.chunk();
    if (!chunk.path().empty() && chunk.path() != path_) {
      path_ = chunk.path();
      RETURN_IF_ERROR(upload_->BeginFile(path_));
    }
    return chunk.data().empty() ? absl::OkStatus() : upload_->Append(chunk.data());
  }

  absl::Status BeginCommit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (upload_ == nullptr) return Invalid("expected a model, but the stream had no message");
    if (total_bytes_ > 0 && upload_->bytes() != total_bytes_) {
      return Invalid("expected the %d bytes that were announced, but %d came", total_bytes_,
                     upload_->bytes());
    }
    // To the reader, a broken stream looks like a complete one. Only a write tells them apart.
    receiving_ = false;
    StartSendInitialMetadata();
    return absl::OkStatus();
  }

  void OnSendInitialMetadataDone(bool ok) override {
    const absl::Status status =
        ok && !context_.IsCancelled()
            ? api_.InBackground([this, self = shared_from_this()] { Commit(); })
            : absl::CancelledError("the client has gone");
    if (status.ok()) return;
    const absl::MutexLock lock(mutex_);
    End(status);
  }

  void OnCancel() override { cancelled_ = true; }

  void Commit() {
    std::unique_ptr<Upload> upload;
    {
      const absl::MutexLock lock(mutex_);
      upload = std::move(upload_);
    }
    absl::StatusOr<v1::UploadModelResponse> result = api_.admin().Commit(
        caller_, verb_, std::move(upload), {.cancelled = &cancelled_}, with_example_);
    absl::StatusOr<ByteBuffer> reply = result.ok() ? Encode(*result) : result.status();
    if (!reply.ok()) return Finish(ToGrpc(reply.status()));
    outgoing_.Swap(&*reply);
    StartWriteAndFinish(&outgoing_, {}, grpc::Status::OK);
  }

  absl::StatusOr<ByteBuffer> Encode(v1::UploadModelResponse& result) const {
    result.set_http_port(http_port_);
    if (verb_.kind == AdminVerb::Kind::kUpload) return Serialize(result);
    v1::CheckModelResponse checked;
    checked.mutable_report()->Swap(result.mutable_report());
    if (result.has_example()) checked.mutable_example()->Swap(result.mutable_example());
    checked.set_http_port(http_port_);
    return Serialize(checked);
  }

  void End(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    receiving_ = false;
    upload_.reset();
    Finish(ToGrpc(status));
  }

  Api& api_;
  grpc::CallbackServerContext& context_;
  const Caller caller_;
  const TransportOptions& options_;
  const AdminVerb& verb_;
  const int http_port_;
  ByteBuffer incoming_;
  ByteBuffer outgoing_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> with_example_ = false;

  absl::Mutex mutex_;
  bool receiving_ ABSL_GUARDED_BY(mutex_) = true;
  Clock::time_point last_progress_ ABSL_GUARDED_BY(mutex_);
  std::string path_ ABSL_GUARDED_BY(mutex_);
  int64_t total_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::unique_ptr<Upload> upload_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

void AddAdminService(Api& api, int http_port, Router& router) {
  router.Add<v1::GetExampleRequest, v1::GetExampleResponse>(
      "/onnxd.v1.Admin/GetExample", Privilege::kAdmin,
      [&api, http_port](const Caller&, auto& in, auto& out) {
        ASSIGN_OR_RETURN(out, api.admin().examples().Get(in.name(), in.version(), {}));
        out.set_http_port(http_port);
        return absl::OkStatus();
      });
  for (const AdminVerb& verb : AdminVerbs()) {
    const std::string path = absl::StrCat("/onnxd.v1.Admin/", verb.rpc);
    if (verb.kind != AdminVerb::Kind::kUnary) {
      router.AddStream(path, verb.privilege, [&api, &verb, http_port](RpcCall& call) {
        return std::make_shared<UploadStream>(api, call, verb, http_port);
      });
      continue;
    }
    router.AddSimple(path, verb.privilege,
                     [&api, &verb](const RpcCall& call, ByteBuffer& in, ByteBuffer& out) {
                       const auto request = verb.NewRequest();
                       const auto response = verb.NewResponse();
                       ASSIGN_OR_RETURN(const Reservation memory,
                                        Parse(in, *request, call.options.max_request_bytes));
                       RETURN_IF_ERROR(api.admin().Call(call.caller, verb, *request, *response));
                       ASSIGN_OR_RETURN(out, Serialize(*response));
                       return absl::OkStatus();
                     });
  }
}

}  // namespace onnxd
