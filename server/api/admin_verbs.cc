#include "server/api/admin_verbs.h"

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/report_proto.h"
#include "server/api/trial_report.h"
#include "server/api/wire_tensor.h"
#include "server/lifecycle/trial.h"

namespace onnxd {
namespace {

using google::protobuf::Message;

// The numbers and hashes of the versions that `is_chosen` accepts.
std::string VersionDetails(const Registry& registry, std::string_view name,
                           absl::FunctionRef<bool(const IndexEntry&)> is_chosen) {
  std::vector<std::string> versions;
  for (const IndexEntry& entry : registry.Index(name)) {
    if (!is_chosen(entry)) continue;
    versions.push_back(absl::StrCat("version=", entry.version, " sha256=", entry.sha256));
  }
  return absl::StrJoin(versions, " ");
}

absl::Status ListModels(Registry& registry, const v1::ListModelsRequest& request,
                        v1::ListModelsResponse& response, AuditRecord& /*audit*/) {
  for (const IndexEntry& entry : registry.Index(request.name())) {
    v1::ModelVersion& out = *response.add_models();
    out.set_name(WireName(entry.name));
    out.set_version(entry.version);
    out.set_state(ModelStateName(entry.state));
    out.set_reason(WireName(entry.reason));
    out.set_active(entry.active);
    out.set_pinned(entry.pinned);
    out.set_sha256(entry.sha256);
    out.set_bytes(entry.bytes);
    out.set_modified(entry.modified);
    *out.mutable_findings() = ToProto(entry.findings);
    if (entry.trial != nullptr) *out.mutable_trial() = ToProto(entry.trial->Totals());
  }
  if (request.name().empty() || !response.models().empty()) return absl::OkStatus();
  return absl::NotFoundError("there is no model " + Quoted(request.name()));
}

absl::Status DeleteModel(Registry& registry, const v1::DeleteModelRequest& request,
                         v1::DeleteModelResponse& response, AuditRecord& audit) {
  audit.details = VersionDetails(registry, request.name(), [&](const IndexEntry& entry) {
    return request.version() == 0 || entry.version == request.version();
  });
  ASSIGN_OR_RETURN(const std::vector<int64_t> removed,
                   registry.Delete(request.name(), request.version()));
  response.set_name(request.name());
  response.mutable_versions()->Add(removed.begin(), removed.end());
  return absl::OkStatus();
}

absl::Status RollbackModel(Registry& registry, const v1::RollbackModelRequest& request,
                           v1::RollbackModelResponse& response, AuditRecord& audit) {
  if (request.unpin()) audit.action = "unpin";
  ASSIGN_OR_RETURN(const int64_t active, request.unpin()
                                             ? registry.Unpin(request.name())
                                             : registry.Pin(request.name(), request.version()));
  audit.details = ActiveVersionDetails(registry, request.name());
  response.set_name(request.name());
  response.set_version(active);
  response.set_pinned(!request.unpin());
  return absl::OkStatus();
}

absl::Status PromoteModel(Registry& registry, const v1::PromoteModelRequest& request,
                          v1::PromoteModelResponse& response, AuditRecord& audit) {
  // Clients send no name to learn whether the server knows of trials.
  if (request.name().empty()) audit.action.clear();
  ASSIGN_OR_RETURN(const int64_t active, registry.Promote(request.name()));
  audit.details = ActiveVersionDetails(registry, request.name());
  response.set_name(request.name());
  response.set_version(active);
  return absl::OkStatus();
}

// Erases the types of a handler's messages.
template <typename Request, typename Response>
AdminVerb::Handler Untyped(absl::Status (*handler)(Registry&, const Request&, Response&,
                                                   AuditRecord&)) {
  return
      [handler](Registry& registry, const Message& request, Message& response, AuditRecord& audit) {
        return handler(registry, google::protobuf::DownCastMessage<Request>(request),
                       google::protobuf::DownCastMessage<Response>(response), audit);
      };
}

std::vector<AdminVerb> MakeVerbs() {
  return {
      {.rpc = "CheckModel",
       .routes = {{"PUT", "/onnxd/v1/check"}, {"POST", "/onnxd/v1/check"}},
       .audit_name = "check",
       .kind = AdminVerb::Kind::kCheck},
      {.rpc = "ListModels",
       .routes = {{"GET", "/onnxd/v1/models"}, {"GET", "/onnxd/v1/models/{name}"}},
       .handler = Untyped(ListModels)},
      {.rpc = "UploadModel",
       .routes = {{"PUT", "/onnxd/v1/models/{name}"}, {"POST", "/onnxd/v1/models/{name}"}},
       .audit_name = "upload",
       .kind = AdminVerb::Kind::kUpload},
      {.rpc = "DeleteModel",
       .routes = {{"DELETE", "/onnxd/v1/models/{name}"},
                  {"DELETE", "/onnxd/v1/models/{name}/versions/{version}"}},
       .audit_name = "delete",
       .handler = Untyped(DeleteModel)},
      {.rpc = "RollbackModel",
       .routes = {{"POST", "/onnxd/v1/models/{name}/rollback"}},
       .audit_name = "rollback",
       .handler = Untyped(RollbackModel),
       .exclusive_fields = {"version", "unpin"}},
      {.rpc = "PromoteModel",
       .routes = {{"POST", "/onnxd/v1/models/{name}/promote"}},
       .audit_name = "promote",
       .handler = Untyped(PromoteModel)},
  };
}

const google::protobuf::MethodDescriptor& MethodOf(const AdminVerb& verb) {
  return *v1::Report::descriptor()->file()->service(0)->FindMethodByName(verb.rpc);
}

std::unique_ptr<Message> NewMessage(const google::protobuf::Descriptor* type) {
  return std::unique_ptr<Message>(
      google::protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
}

}  // namespace

std::unique_ptr<Message> AdminVerb::NewRequest() const {
  return NewMessage(MethodOf(*this).input_type());
}

std::unique_ptr<Message> AdminVerb::NewResponse() const {
  return NewMessage(MethodOf(*this).output_type());
}

std::span<const AdminVerb> AdminVerbs() {
  static const auto* const verbs = new std::vector(MakeVerbs());
  return *verbs;
}

std::string ActiveVersionDetails(const Registry& registry, std::string_view name) {
  return VersionDetails(registry, name, [](const IndexEntry& entry) { return entry.active; });
}

}  // namespace onnxd
