// Store::Delete: removes one version, or a whole model, from the disk.
#include <unistd.h>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/store.h"

namespace onnxd {

absl::StatusOr<std::vector<int64_t>> Store::Delete(std::string_view name, int64_t version) const {
  // Locking writes the store's records, which a call with a wrong name should not cause.
  RETURN_IF_ERROR(layout_.Locate(name).status());
  ASSIGN_OR_RETURN(LockedModel locked, Lock(name));
  const ModelFolder& model = locked.model;
  if (version != 0) RETURN_IF_ERROR(CheckHasVersion(model, version));
  if (model.folder.empty() && model.versions.empty()) {
    return absl::NotFoundError("there is no model " + Quoted(name));
  }
  if (!model.in_store || (version != 0 && !model.versions.at(version).loose_file.empty())) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "model %s is a file outside any version folder; remove the file itself", Quoted(name)));
  }
  if (version != 0) RETURN_IF_ERROR(CheckNotALink(model.folder));

  const int64_t highest = locked.HighestNumber();
  const int64_t pin = locked.record.pin;
  const TrialPlan trial = TrialInForce(locked.record, model);
  if (trial && version == pin) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "version %d of model %s serves while version %d is tried; run `onnxd promote` first",
        version, Quoted(name), trial.version));
  }
  RETURN_IF_ERROR(WriteRecord(locked, {.highest = highest, .pin = pin, .trial = trial}));
  RETURN_IF_ERROR(
      Discard(version == 0 ? model.folder : model.versions.at(version).folder, layout_.root()));
  // This succeeds only if the last version has gone, and nothing else is there.
  rmdir(model.folder.c_str());
  if (pin != 0 && (version == 0 || version == pin)) {
    RETURN_IF_ERROR(WriteRecord(locked, {.highest = highest}));
  } else if (trial && version == trial.version) {
    RETURN_IF_ERROR(WriteRecord(locked, {.highest = highest, .pin = pin}));
  }
  if (version != 0) return std::vector{version};
  std::vector<int64_t> removed;
  for (const auto& [number, source] : model.versions) removed.push_back(number);
  return removed;
}

}  // namespace onnxd
