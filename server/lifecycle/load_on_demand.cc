// Loading a version for the requests that wait for it. residency.h makes the room.
#include <chrono>
#include <thread>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/lifecycle/catalog.h"
#include "server/lifecycle/registry.h"
#include "server/lifecycle/version_slot.h"

namespace onnxd {

absl::StatusOr<ModelVersionPtr> Registry::Use(const ModelVersion& found,
                                              std::span<const ModelVersionPtr> held) {
  found.slot->AwaitDrain();
  if (ModelVersionPtr version = found.slot->Use(/*even_if_draining=*/true)) return version;
  VersionSet::Demand demand{.version = found.version, .held = held};
  // The lock's holder may be waiting for the memory of `held`, so the caller must let go of those
  // and ask again.
  LockedEntry model = catalog_->Lock(found.name, /*wait=*/held.empty());
  if (model.entry == nullptr) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return nullptr;
  }
  catalog_->Update(model, {.demand = &demand}).IgnoreError();
  if (demand.loaded != nullptr) return demand.loaded;
  if (stopping_) return absl::UnavailableError("the server is stopping");
  if (demand.crowded_out) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "model ", Quoted(found.name),
        " does not fit in --memory-budget beside the other models that the request needs"));
  }
  const auto state = model->served.state();
  if (!state->loaded.contains(found.version)) return nullptr;
  // The store could not be read, so the version is still listed.
  RETURN_IF_ERROR(LastLoadStatus(model));
  return absl::UnavailableError(absl::StrCat("model ", Quoted(found.name), " did not load"));
}

}  // namespace onnxd
