#include "server/store/store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

constexpr int kFormat = 1;

absl::Status Damaged(std::string_view record) {
  return absl::DataLossError(absl::StrFormat("the store's record %s is damaged",
                                             Quoted(absl::StrCat(kRecordPrefix, "/", record))));
}

int64_t HighestOf(const ModelFolder& model) { return LeadingVersion(model, /*pin=*/0); }

// Samples gate an upload, but do not change what is served.
Manifest WithoutSamples(Manifest manifest) {
  std::erase_if(manifest, [](const auto& file) { return file.first.starts_with(kSamplePrefix); });
  return manifest;
}

bool HoldsIntact(const VersionSource& source, const Manifest& content) {
  const absl::StatusOr<Manifest> stored = ReadManifest(source.folder);
  return stored.ok() && WithoutSamples(*stored) == WithoutSamples(content) &&
         FindDamage(source.folder).empty();
}

absl::Status SyncStaged(const Path& folder, const Manifest& manifest) {
  std::set<Path> paths = {folder, folder / kManifestFile};
  for (const auto& [file, hash] : manifest) {
    for (Path path = file; !path.empty(); path = path.parent_path()) paths.insert(folder / path);
  }
  for (const Path& path : paths) RETURN_IF_ERROR(SyncPath(path));
  return absl::OkStatus();
}

absl::Status CheckNotALink(const Path& folder) {
  if (!IsLink(folder)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("the folder of model %s is a link, and onnxd changes nothing through links",
                      Quoted(folder.filename().native())));
}

}  // namespace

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
  if (layout_.IsOneModel()) {
    return absl::FailedPreconditionError(
        "the server was started on a single model, not on a model repository, so it stores no "
        "changes");
  }
  if (access(layout_.root().c_str(), W_OK) == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the model repository is read-only: ", FileError("write to", layout_.root()).message()));
}

absl::StatusOr<ModelRecord> Store::ReadRecord(std::string_view name) const {
  const absl::StatusOr<std::string> text = ReadTextFile(Records() / "models" / name);
  if (absl::IsNotFound(text.status())) return ModelRecord{};
  if (!text.ok() && !absl::IsInvalidArgument(text.status())) return text.status();
  const std::string content = text.value_or("");
  const std::vector<std::string_view> words =
      absl::StrSplit(content, absl::ByAnyChar(" \n"), absl::SkipEmpty());
  // Later releases may add lines after these two.
  ModelRecord record;
  if (words.size() < 4 || words[0] != "highest" || !absl::SimpleAtoi(words[1], &record.highest) ||
      words[2] != "pin" || !absl::SimpleAtoi(words[3], &record.pin)) {
    return Damaged(absl::StrCat("models/", name));
  }
  return record;
}

absl::StatusOr<StoredModel> Store::Read(std::string_view name) const {
  StoredModel stored;
  ASSIGN_OR_RETURN(stored.source, layout_.Locate(name));
  if (stored.source.in_store) {
    ASSIGN_OR_RETURN(const ModelRecord record, ReadRecord(name));
    if (stored.source.versions.contains(record.pin)) stored.pin = record.pin;
  }
  return stored;
}

absl::StatusOr<Store::Turn> Store::TakeTurn(std::string_view name) {
  RETURN_IF_ERROR(CheckModelName(name));
  RETURN_IF_ERROR(CheckWritable());
  RETURN_IF_ERROR(CheckFormat());
  RETURN_IF_ERROR(EnsureFolder(Records()));
  Turn turn;
  ASSIGN_OR_RETURN(turn.lock, File::Open(Records() / "lock", O_RDWR | O_CREAT));
  RETURN_IF_ERROR(turn.lock.Lock());
  if (!IsFile(Records() / "format")) {
    RETURN_IF_ERROR(
        ReplaceFile(Records() / "format", absl::StrCat(kFormat, "\n"), Records() / "next"));
  }
  RETURN_IF_ERROR(EnsureFolder(Records() / "models"));
  absl::StatusOr<ModelFolder> model = layout_.Locate(name);
  if (!model.ok() && !absl::IsNotFound(model.status())) return model.status();
  turn.model = std::move(model).value_or(ModelFolder{.name = std::string(name)});
  ASSIGN_OR_RETURN(turn.record, ReadRecord(name));
  return turn;
}

absl::Status Store::WriteRecord(Turn& turn, const ModelRecord& record) {
  if (record == turn.record) return absl::OkStatus();
  turn.record = record;
  return ReplaceFile(Records() / "models" / turn.model.name,
                     absl::StrFormat("highest %d\npin %d\n", record.highest, record.pin),
                     Records() / "next");
}

absl::StatusOr<Store::Published> Store::Publish(std::string_view name, const StagingFolder& staged,
                                                const Manifest& manifest) {
  RETURN_IF_ERROR(SyncStaged(staged.path(), manifest));
  ASSIGN_OR_RETURN(Turn turn, TakeTurn(name));
  const auto& versions = turn.model.versions;
  const int64_t pin = versions.contains(turn.record.pin) ? turn.record.pin : 0;
  const int64_t active = LeadingVersion(turn.model, pin);
  if (active != 0 && HoldsIntact(versions.at(active), manifest)) {
    return Published{.version = active, .unchanged = true};
  }

  const Path folder = layout_.root() / name;
  RETURN_IF_ERROR(CheckNotALink(folder));
  if (IsFile(folder)) return Invalid("the name %s is taken by a file in the store", Quoted(name));
  const int64_t highest = std::max(turn.record.highest, HighestOf(turn.model));
  const int64_t version = highest < INT64_MAX ? highest + 1 : 0;
  if (!VersionOfFolder(absl::StrCat(version))) {
    return Invalid("model %s has no version number left after %d", Quoted(name), highest);
  }
  // The number is spent first and the pin cleared last, so a crash in between skips a number or
  // leaves the rollback in force.
  RETURN_IF_ERROR(WriteRecord(turn, {.highest = version, .pin = pin}));
  RETURN_IF_ERROR(EnsureFolder(folder));
  const Path target = folder / absl::StrCat(version);
  if (rename(staged.path().c_str(), target.c_str()) != 0) return FileError("publish", target);
  RETURN_IF_ERROR(SyncPath(folder));
  RETURN_IF_ERROR(WriteRecord(turn, {.highest = version}));
  return Published{.version = version, .unchanged = false};
}

absl::StatusOr<std::vector<int64_t>> Store::Remove(std::string_view name, int64_t version) {
  RETURN_IF_ERROR(layout_.Locate(name).status());
  ASSIGN_OR_RETURN(Turn turn, TakeTurn(name));
  const ModelFolder& model = turn.model;
  if (version != 0) RETURN_IF_ERROR(CheckHasVersion(model, version));
  if (model.folder.empty() && model.versions.empty()) return layout_.Locate(name).status();
  if (!model.in_store || (version != 0 && !model.versions.at(version).loose_file.empty())) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "model %s is a file outside any version folder; remove the file itself", Quoted(name)));
  }
  if (version != 0) RETURN_IF_ERROR(CheckNotALink(model.folder));

  // Versions that were copied into place have spent their numbers too.
  const int64_t highest = std::max(turn.record.highest, HighestOf(model));
  RETURN_IF_ERROR(WriteRecord(turn, {.highest = highest, .pin = turn.record.pin}));
  RETURN_IF_ERROR(
      Discard(version == 0 ? model.folder : model.versions.at(version).folder, layout_.root()));
  // This succeeds only if the last version has gone, and nothing else is there.
  rmdir(model.folder.c_str());
  if (version == 0 || version == turn.record.pin) {
    RETURN_IF_ERROR(WriteRecord(turn, {.highest = highest}));
  }
  if (version != 0) return std::vector{version};
  std::vector<int64_t> removed;
  for (const auto& [number, source] : model.versions) removed.push_back(number);
  return removed;
}

absl::Status Store::SetPin(std::string_view name, int64_t version) {
  ASSIGN_OR_RETURN(Turn turn, TakeTurn(name));
  if (version != 0) RETURN_IF_ERROR(CheckHasVersion(turn.model, version));
  return WriteRecord(turn, {.highest = turn.record.highest, .pin = version});
}

}  // namespace onnxd
