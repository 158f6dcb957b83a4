// onnxd.v1.Admin.
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "onnxd/v1/admin.pb.h"
#include "server/api/wire_tensor.h"
#include "server/grpc/router.h"
#include "server/servables/graph/classification.h"

namespace onnxd {
namespace {

using grpc::ByteBuffer;

std::string MethodPath(std::string_view method) { return absl::StrCat("/onnxd.v1.Admin/", method); }

void Describe(const Finding& finding, v1::Finding& out) {
  out.set_severity(SeverityName(finding.severity));
  out.set_code(finding.code);
  out.set_place(finding.place);
  out.set_path(finding.path);
  out.set_message(finding.message);
  out.set_advice(finding.advice);
}

void Describe(const ValueSpec& spec, v1::ValueSpec& out) {
  out.set_name(WireName(spec.name));
  out.set_kind(spec.kind == ValueKind::kSequence ? "sequence" : "tensor");
  out.set_optional(spec.optional);
  out.set_has_default(spec.has_default);
  out.set_dtype(DTypeName(spec.dtype));
  out.set_has_rank(spec.has_rank);
  out.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
  for (const std::string& name : spec.dim_names) out.add_dim_names(Printable(name));
  for (const std::string& label : LabelTexts(spec.class_labels)) {
    out.add_class_labels(Printable(label));
  }
  out.set_type(Printable(spec.TypeString()));
}

void Describe(const ModelSummary& summary, v1::ModelSummary& out) {
  out.set_producer(Printable(summary.producer));
  out.set_ir_version(summary.ir_version);
  for (const auto& [domain, version] : summary.opsets) {
    (*out.mutable_opsets())[Printable(domain)] = version;
  }
  for (const auto& [type, count] : summary.operators) {
    (*out.mutable_operators())[Printable(type)] = count;
  }
  for (const ValueSpec& input : summary.inputs) Describe(input, *out.add_inputs());
  for (const ValueSpec& output : summary.outputs) Describe(output, *out.add_outputs());
  out.set_parameters(summary.parameters);
  out.set_parameter_bytes(summary.parameter_bytes);
  out.set_flops(summary.flops);
  out.set_activation_bytes(summary.activation_bytes);
  out.mutable_batching()->set_rows_independent(summary.batching.rows_independent);
  out.mutable_batching()->set_obstacle(Printable(summary.batching.obstacle));
}

void Describe(const Report& report, v1::Report& out) {
  out.set_verdict(VerdictName(report.verdict()));
  for (const Finding& finding : report.findings) Describe(finding, *out.add_findings());
  Describe(report.summary, *out.mutable_summary());
}

void Describe(const IndexEntry& entry, v1::ModelVersion& out) {
  out.set_name(Printable(entry.name));
  out.set_version(entry.version);
  out.set_state(ModelStateName(entry.state));
  out.set_reason(entry.reason);
  out.set_active(entry.active);
  out.set_pinned(entry.pinned);
  out.set_sha256(entry.sha256);
  out.set_bytes(entry.bytes);
  out.set_modified(entry.modified);
  for (const Finding& finding : entry.findings) Describe(finding, *out.add_findings());
}

// UploadModel, and CheckModel, whose requests are the same but for the name.
class UploadStream final : public Stream {
 public:
  UploadStream(Api& api, const RpcCall& call, bool stores, int http_port)
      : api_(api),
        context_(call.context),
        caller_(call.caller),
        stores_(stores),
        http_port_(http_port) {}

  void Begin() override { Read(); }

  void ExpireIfStalled(std::chrono::milliseconds limit) override {
    const std::lock_guard lock(mutex_);
    if (!receiving_ || Clock::now() - last_progress_ < limit) return;
    End(absl::DeadlineExceededError(
        absl::StrFormat("nothing came for %g s (--idle-timeout-seconds)",
                        limit / std::chrono::duration<double>(1))));
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Read() {
    last_progress_ = Clock::now();
    StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    if (!receiving_) return;
    const absl::Status status = ok ? Take() : BeginCommit();
    if (!status.ok()) {
      End(status);
    } else if (ok) {
      Read();
    }
  }

  absl::Status Take() {
    v1::UploadModelRequest request;
    ASSIGN_OR_RETURN(const Reservation memory, Parse(incoming_, request));
    if (upload_ == nullptr) {
      name_ = request.name();
      total_bytes_ = request.total_bytes();
      ASSIGN_OR_RETURN(upload_,
                       stores_ ? api_.BeginUpload(caller_, name_) : api_.BeginCheck(caller_));
      RETURN_IF_ERROR(upload_->Announce(total_bytes_));
    }
    const v1::FileChunk& chunk = request.chunk();
    if (!chunk.path().empty() && chunk.path() != path_) {
      path_ = chunk.path();
      RETURN_IF_ERROR(upload_->BeginFile(path_));
    }
    return chunk.data().empty() ? absl::OkStatus() : upload_->Append(chunk.data());
  }

  absl::Status BeginCommit() {
    if (upload_ == nullptr) return Invalid("expected a model, but the stream had no message");
    if (total_bytes_ > 0 && upload_->bytes() != total_bytes_) {
      return Invalid("expected the %d bytes that were announced, but %d came", total_bytes_,
                     upload_->bytes());
    }
    // A broken stream ends its reads just as a complete one does. Only a write tells them apart.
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
    const std::lock_guard lock(mutex_);
    End(status);
  }

  void Commit() {
    const absl::StatusOr<UploadResult> result = api_.Commit(caller_, std::move(upload_));
    if (!result.ok()) {
      Finish(ToGrpc(result.status()));
      return;
    }
    const auto complete = [&](auto& response) {
      Describe(result->report, *response.mutable_report());
      response.set_http_port(http_port_);
      return Serialize(response);
    };
    v1::CheckModelResponse checked;
    v1::UploadModelResponse stored;
    stored.set_name(name_);
    stored.set_version(result->version);
    stored.set_unchanged(result->unchanged);
    stored.set_sha256(result->sha256);
    outgoing_ = stores_ ? complete(stored) : complete(checked);
    StartWriteAndFinish(&outgoing_, {}, grpc::Status::OK);
  }

  void End(const absl::Status& status) {
    receiving_ = false;
    upload_.reset();
    Finish(ToGrpc(status));
  }

  Api& api_;
  grpc::CallbackServerContext& context_;
  const Caller caller_;
  const bool stores_;
  const int http_port_;
  ByteBuffer incoming_;
  ByteBuffer outgoing_;

  // Guards the rest while files are coming in.
  std::mutex mutex_;
  bool receiving_ = true;
  Clock::time_point last_progress_;
  std::string name_;
  std::string path_;
  int64_t total_bytes_ = 0;
  std::unique_ptr<Upload> upload_;
};

}  // namespace

void AddAdminService(Api& api, int http_port, Router& router) {
  for (const bool stores : {true, false}) {
    router.AddStream(MethodPath(stores ? "UploadModel" : "CheckModel"), Privilege::kAdmin,
                     [&api, stores, http_port](RpcCall& call) {
                       return std::make_shared<UploadStream>(api, call, stores, http_port);
                     });
  }
  router.Add<v1::ListModelsRequest, v1::ListModelsResponse>(
      MethodPath("ListModels"), Privilege::kAdmin, [&api](const Caller&, auto& in, auto& out) {
        ASSIGN_OR_RETURN(const std::vector<IndexEntry> entries, api.ListModels(in.name()));
        for (const IndexEntry& entry : entries) Describe(entry, *out.add_models());
        return absl::OkStatus();
      });
  router.Add<v1::DeleteModelRequest, v1::DeleteModelResponse>(
      MethodPath("DeleteModel"), Privilege::kAdmin,
      [&api](const Caller& caller, auto& in, auto& out) {
        ASSIGN_OR_RETURN(const auto versions, api.Delete(caller, in.name(), in.version()));
        out.mutable_versions()->Add(versions.begin(), versions.end());
        return absl::OkStatus();
      });
  router.Add<v1::RollbackModelRequest, v1::RollbackModelResponse>(
      MethodPath("RollbackModel"), Privilege::kAdmin,
      [&api](const Caller& caller, auto& in, auto& out) {
        const absl::StatusOr<int64_t> version =
            in.unpin() ? api.Unpin(caller, in.name()) : api.Pin(caller, in.name(), in.version());
        out.set_version(version.value_or(0));
        return version.status();
      });
}

}  // namespace onnxd
