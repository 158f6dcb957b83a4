#include "server/store/store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/mirror.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

constexpr int kFormat = 1;

absl::Status Damaged(std::string_view record) {
  return absl::DataLossError(absl::StrFormat("the store's record %s is damaged",
                                             Quoted(absl::StrCat(kRecordPrefix, "/", record))));
}

// `words` are those after the record's first two lines. A line that is not understood is ignored,
// as earlier releases ignore it, which leaves the pinned version serving.
TrialPlan ParseTrial(std::span<const std::string_view> words) {
  TrialPlan trial;
  if (words.size() < 2 || !absl::SimpleAtoi(words[1], &trial.version)) return {};
  if (words[0] == "shadow") {
    trial.kind = TrialPlan::Kind::kShadow;
  } else if (words[0] == "canary" && words.size() > 2 &&
             absl::SimpleAtoi(words[2], &trial.percent) && trial.percent >= 1 &&
             trial.percent <= 99) {
    trial.kind = TrialPlan::Kind::kCanary;
  }
  return trial ? trial : TrialPlan{};
}

std::string TrialLine(const TrialPlan& trial) {
  if (!trial) return "";
  return trial.kind == TrialPlan::Kind::kShadow
             ? absl::StrFormat("shadow %d\n", trial.version)
             : absl::StrFormat("canary %d %d\n", trial.version, trial.percent);
}

int64_t HighestOf(const ModelFolder& model) { return PolicyVersion(model, /*pin=*/0); }

}  // namespace

TrialPlan TrialInForce(const ModelRecord& record, const ModelFolder& model) {
  const bool in_force = record.trial.version != record.pin && model.versions.contains(record.pin) &&
                        model.versions.contains(record.trial.version);
  return in_force ? record.trial : TrialPlan{};
}

absl::Status CheckMayPublish(std::string_view name, const TrialPlan& current, const TrialPlan& next,
                             int64_t active) {
  if (current) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "version %d of model %s is a %s; end that first, with `onnxd promote` or `onnxd rollback`",
        current.version, Quoted(name),
        current.kind == TrialPlan::Kind::kCanary ? "canary" : "shadow"));
  }
  if (!next || active != 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "a canary or a shadow needs an active version in a version folder, and model %s has none. "
      "Upload it under the name of the model that it is to replace",
      Quoted(name)));
}

absl::Status CheckHasVersion(const ModelFolder& model, int64_t version) {
  if (model.versions.contains(version)) return absl::OkStatus();
  const auto& versions = model.versions;
  const std::string known = versions.empty() ? "none"
                            : versions.size() == 1
                                ? absl::StrCat("only version ", HighestOf(model))
                                : absl::StrFormat("%d, from %d to %d", versions.size(),
                                                  versions.begin()->first, HighestOf(model));
  return absl::NotFoundError(
      absl::StrFormat("model %s has no version %d; it has %s", Quoted(model.name), version, known));
}

int64_t Store::LockedModel::HighestNumber() const {
  return std::max(record.highest, HighestOf(model));
}

absl::Status Store::CheckNotALink(const Path& model_folder) {
  ASSIGN_OR_RETURN(const FileInfo info, StatLink(model_folder));
  if (info.type != FileType::kLink) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("the folder of model %s is a link, and onnxd changes nothing through links",
                      Quoted(model_folder.filename().native())));
}

Path Store::Records() const { return layout_.root() / kRecordPrefix; }

absl::Status Store::CheckFormat() const {
  const absl::StatusOr<std::string> text = ReadTextFile(Records() / "format");
  if (absl::IsNotFound(text.status())) return absl::OkStatus();
  RETURN_IF_ERROR(text.status());
  int64_t format = 0;
  if (!absl::SimpleAtoi(*text, &format) || format < 1) return Damaged("format");
  if (format <= kFormat) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "the store has format %d, from a newer release of onnxd; this one reads up to format %d",
      format, kFormat));
}

absl::Status Store::CheckWritable() const {
  if (const Mirror* mirror = MirrorOf(layout_.root())) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the model repository %s is read-only, since replicas could overwrite each other's changes "
        "there; change its files with an S3 client instead",
        mirror->url()));
  }
  ASSIGN_OR_RETURN(const bool one_model, layout_.IsOneModel());
  if (one_model) {
    return absl::FailedPreconditionError(
        "the server was started on a single model, not on a model repository, so it stores no "
        "changes");
  }
  if (access(layout_.root().c_str(), W_OK) == 0) return absl::OkStatus();
  const absl::Status error = FileError("write to", layout_.root());
  return absl::IsFailedPrecondition(error) ? At("the model repository is read-only", error)
                                           : absl::UnavailableError(error.message());
}

absl::StatusOr<ModelRecord> Store::ReadRecord(std::string_view name) const {
  const absl::StatusOr<std::string> text = ReadTextFile(Records() / "models" / name);
  if (absl::IsNotFound(text.status())) return ModelRecord{};
  if (!text.ok() && !absl::IsInvalidArgument(text.status())) return text.status();
  const std::string content = text.value_or("");
  const std::vector<std::string_view> words =
      absl::StrSplit(content, absl::ByAnyChar(" \r\n"), absl::SkipEmpty());
  // Later releases may add lines after those that are read here.
  ModelRecord record;
  if (words.size() < 4 || words[0] != "highest" || !absl::SimpleAtoi(words[1], &record.highest) ||
      words[2] != "pin" || !absl::SimpleAtoi(words[3], &record.pin)) {
    return Damaged(absl::StrCat("models/", name));
  }
  record.trial = ParseTrial(std::span(words).subspan(4));
  return record;
}

absl::StatusOr<StoredModel> Store::Read(std::string_view name) const {
  StoredModel stored;
  ASSIGN_OR_RETURN(stored.source, layout_.Locate(name));
  if (stored.source.in_store) {
    ASSIGN_OR_RETURN(const ModelRecord record, ReadRecord(name));
    if (stored.source.versions.contains(record.pin)) stored.pin = record.pin;
    stored.trial = TrialInForce(record, stored.source);
  }
  return stored;
}

absl::StatusOr<Store::LockedModel> Store::Lock(std::string_view name) const {
  RETURN_IF_ERROR(CheckModelName(name));
  RETURN_IF_ERROR(CheckWritable());
  RETURN_IF_ERROR(CheckFormat());
  RETURN_IF_ERROR(EnsureFolder(Records()));
  LockedModel locked;
  ASSIGN_OR_RETURN(locked.lock, File::Open(Records() / "lock", O_RDWR | O_CREAT));
  RETURN_IF_ERROR(locked.lock.Lock());
  ASSIGN_OR_RETURN(const FileInfo format, Stat(Records() / "format"));
  if (!format.is_file()) {
    RETURN_IF_ERROR(
        ReplaceFile(Records() / "format", absl::StrCat(kFormat, "\n"), Records() / "next"));
  }
  RETURN_IF_ERROR(EnsureFolder(Records() / "models"));
  absl::StatusOr<ModelFolder> model = layout_.Locate(name);
  if (!model.ok() && !absl::IsNotFound(model.status())) return model.status();
  locked.model = std::move(model).value_or(ModelFolder{.name = std::string(name)});
  ASSIGN_OR_RETURN(locked.record, ReadRecord(name));
  return locked;
}

absl::Status Store::WriteRecord(LockedModel& locked, const ModelRecord& record) const {
  // The call that wrote the same record may have failed to sync it.
  if (record == locked.record) return SyncPath(Records() / "models");
  locked.record = record;
  return ReplaceFile(Records() / "models" / locked.model.name,
                     absl::StrFormat("highest %d\npin %d\n%s", record.highest, record.pin,
                                     TrialLine(record.trial)),
                     Records() / "next");
}

absl::Status Store::SetPin(std::string_view name, int64_t version) const {
  ASSIGN_OR_RETURN(LockedModel locked, Lock(name));
  if (version != 0) RETURN_IF_ERROR(CheckHasVersion(locked.model, version));
  return WriteRecord(locked, {.highest = locked.record.highest, .pin = version});
}

absl::Status Store::EndTrial(std::string_view name, const TrialPlan& trial, int64_t pin) const {
  ASSIGN_OR_RETURN(LockedModel locked, Lock(name));
  if (TrialInForce(locked.record, locked.model) != trial) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the trial of version %d of model %s has just ended", trial.version, Quoted(name)));
  }
  if (pin != 0) RETURN_IF_ERROR(CheckHasVersion(locked.model, pin));
  return WriteRecord(locked, {.highest = locked.record.highest, .pin = pin});
}

}  // namespace onnxd
