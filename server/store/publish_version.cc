// Store::Publish: turns an upload's staged files into a model's next version.
#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/names.h"
#include "server/store/store.h"

namespace onnxd {
namespace {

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

}  // namespace

absl::StatusOr<Store::Published> Store::Publish(std::string_view name, const StagingFolder& staged,
                                                const Manifest& manifest, TrialPlan trial,
                                                int64_t baseline) const {
  RETURN_IF_ERROR(SyncStaged(staged.path(), manifest));
  ASSIGN_OR_RETURN(LockedModel locked, Lock(name));
  const Path folder = layout_.root() / name;
  const auto& versions = locked.model.versions;
  const int64_t pin = versions.contains(locked.record.pin) ? locked.record.pin : 0;
  const bool can_pin = locked.model.in_store && versions.contains(baseline) &&
                       versions.at(baseline).loose_file.empty();
  RETURN_IF_ERROR(CheckMayPublish(name, TrialInForce(locked.record, locked.model), trial,
                                  can_pin ? baseline : 0));
  const int64_t active = trial ? baseline : PolicyVersion(locked.model, pin);
  if (active != 0 && HoldsIntact(versions.at(active), manifest)) {
    // This may be the retry of an upload that failed between its rename and its sync.
    RETURN_IF_ERROR(SyncPath(versions.at(active).folder.parent_path()));
    return Published{.version = active, .unchanged = true};
  }

  RETURN_IF_ERROR(CheckNotALink(folder));
  if (IsFile(folder)) return Invalid("the name %s is taken by a file in the store", Quoted(name));
  const int64_t highest = locked.HighestNumber();
  const int64_t version = highest < INT64_MAX ? highest + 1 : 0;
  if (!VersionOfFolder(absl::StrCat(version))) {
    return Invalid("model %s has no version number left after %d", Quoted(name), highest);
  }
  // The version number is recorded as used first and the pin cleared last, so a crash in between
  // skips a number or leaves the rollback in force. A trial's pin comes first too, so that no
  // replica of any release ever sees its version as the active one.
  if (trial) trial.version = version;
  RETURN_IF_ERROR(
      WriteRecord(locked, {.highest = version, .pin = trial ? active : pin, .trial = trial}));
  RETURN_IF_ERROR(EnsureFolder(folder));
  const Path target = folder / absl::StrCat(version);
  if (rename(staged.path().c_str(), target.c_str()) != 0) return FileError("publish", target);
  RETURN_IF_ERROR(SyncPath(folder));
  if (pin != 0 && !trial) RETURN_IF_ERROR(WriteRecord(locked, {.highest = version}));
  return Published{.version = version, .unchanged = false};
}

}  // namespace onnxd
