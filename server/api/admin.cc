#include "server/api/admin.h"

#include <functional>
#include <optional>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/report_proto.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

using google::protobuf::Message;

std::string ModelNameOf(const Message& request) {
  const auto* field = request.GetDescriptor()->FindFieldByName("name");
  return field == nullptr ? "" : request.GetReflection()->GetString(request, field);
}

UploadOutcome OutcomeOf(const absl::StatusOr<UploadResult>& result) {
  if (!result.ok()) return UploadOutcome::kFailed;
  if (result->report.verdict() == Verdict::kRejected) return UploadOutcome::kRejected;
  return result->unchanged ? UploadOutcome::kUnchanged : UploadOutcome::kStored;
}

absl::StatusOr<TrialPlan> PlanTrial(int canary_percent, bool shadow) {
  if (canary_percent == 0 && shadow) return TrialPlan{.kind = TrialPlan::Kind::kShadow};
  if (canary_percent == 0) return TrialPlan{};
  if (shadow) return Invalid("a version can be a canary or a shadow, but not both");
  if (canary_percent < 1 || canary_percent > 99) {
    return Invalid("a canary's share is %d percent; expected 1 to 99", canary_percent);
  }
  return TrialPlan{.kind = TrialPlan::Kind::kCanary, .percent = canary_percent};
}

}  // namespace

absl::Status Admin::Call(const Caller& caller, const AdminVerb& verb, const Message& request,
                         Message& response) {
  AuditRecord audit{.action = std::string(verb.audit_name), .model = ModelNameOf(request)};
  absl::Status status = verb.handler(registry_, request, response, audit);
  if (!audit.action.empty()) WriteAuditLog(caller, audit, status);
  return status;
}

absl::StatusOr<std::unique_ptr<Upload>> Admin::BeginUpload(const Caller& caller,
                                                           const AdminVerb& verb,
                                                           std::string_view name,
                                                           int canary_percent, bool shadow) {
  const bool is_check = verb.kind == AdminVerb::Kind::kCheck;
  const absl::StatusOr<TrialPlan> trial = PlanTrial(canary_percent, shadow);
  auto upload = is_check     ? registry_.BeginTemporaryUpload()
                : trial.ok() ? registry_.BeginUpload(name, *trial)
                             : trial.status();
  const AuditRecord audit{.action = std::string(verb.audit_name),
                          .model = std::string(is_check ? "" : name)};
  // An upload that never reaches Commit is logged too.
  auto log_failure = [caller, audit](const absl::Status& failure) {
    WriteAuditLog(caller, audit, failure);
  };
  if (upload.ok()) {
    (*upload)->OnAbandoned(std::move(log_failure));
  } else {
    log_failure(upload.status());
  }
  return upload;
}

absl::StatusOr<v1::UploadModelResponse> Admin::Commit(const Caller& caller, const AdminVerb& verb,
                                                      std::unique_ptr<Upload> upload,
                                                      const RunControl& control,
                                                      bool with_example) {
  AuditRecord audit{.action = std::string(verb.audit_name), .model = upload->model_name()};
  const int64_t bytes = upload->bytes();
  std::optional<v1::Example> example;
  const std::function try_out = [&](const ModelVersion& model, const VersionSource& source) {
    example = FindExample(model, source, control);
  };
  const absl::StatusOr<UploadResult> result =
      registry_.Commit(std::move(upload), control, with_example ? try_out : nullptr);
  if (result.ok()) {
    audit.details = absl::StrFormat("verdict=%s version=%d bytes=%d sha256=%s",
                                    VerdictName(result->report.verdict()), result->version, bytes,
                                    result->sha256);
    if (result->trial) {
      absl::StrAppend(&audit.details, result->trial.percent > 0
                                          ? absl::StrCat(" canary=", result->trial.percent)
                                          : " shadow=true");
    }
  }
  WriteAuditLog(caller, audit, result.status());
  if (verb.kind == AdminVerb::Kind::kUpload) {
    const absl::MutexLock lock(mutex_);
    ++counts_.uploads[static_cast<int>(OutcomeOf(result))];
    counts_.uploaded_bytes += bytes;
  }
  RETURN_IF_ERROR(result.status());
  v1::UploadModelResponse response;
  *response.mutable_report() = ToProto(result->report);
  if (with_example && !IsRejected(response.report())) {
    *response.mutable_example() = example ? *example : GuessExample(response.report());
  }
  if (verb.kind == AdminVerb::Kind::kCheck) return response;
  response.set_name(audit.model);
  response.set_version(result->version);
  response.set_unchanged(result->unchanged);
  response.set_sha256(result->sha256);
  if (result->trial) {
    response.mutable_trial()->set_kind(result->trial.percent > 0 ? "canary" : "shadow");
    response.mutable_trial()->set_percent(result->trial.percent);
  }
  response.set_error(ErrorSummary(result->report.findings));
  return response;
}

absl::Status Admin::Load(const Caller& caller, std::string_view name,
                         const LoadOverrides& overrides) {
  absl::Status status = registry_.Load(name, overrides);
  WriteAuditLog(caller, {"load", std::string(name), ActiveVersionDetails(registry_, name)}, status);
  return status;
}

absl::Status Admin::Unload(const Caller& caller, std::string_view name, bool dependents) {
  const AuditRecord audit{"unload", std::string(name), ActiveVersionDetails(registry_, name)};
  absl::Status status = registry_.Unload(name, dependents);
  WriteAuditLog(caller, audit, status);
  return status;
}

void Admin::FillUploadCounts(ServerCounts& counts) const {
  const absl::MutexLock lock(mutex_);
  counts.uploads = counts_.uploads;
  counts.uploaded_bytes = counts_.uploaded_bytes;
}

absl::Status SetLoadParameter(std::string_view key, std::string value, LoadOverrides& overrides) {
  constexpr std::string_view kFilePrefix = "file:";
  if (key == "config") {
    overrides.config_json = std::move(value);
  } else if (key.starts_with(kFilePrefix)) {
    overrides.files[std::string(key.substr(kFilePrefix.size()))] = std::move(value);
  } else {
    return Invalid("expected the parameter \"config\" or \"file:<version>/<name>\", but got %s",
                   Quoted(key));
  }
  return absl::OkStatus();
}

}  // namespace onnxd
