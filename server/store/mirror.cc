#include "server/store/mirror.h"

#include <algorithm>
#include <vector>

#include "absl/base/no_destructor.h"
#include "engine/base/status.h"
#include "server/store/repositories.h"

namespace onnxd {
namespace {

// Needs no lock, since it changes only while there is no registry to read it.
std::vector<Mirror*>& Mirrors() {
  static absl::NoDestructor<std::vector<Mirror*>> mirrors;
  return *mirrors;
}

}  // namespace

Mirror::Mirror(std::string url, const Path& root)
    : url_(std::move(url)), root_(StoreLayout(root, "").root()) {
  Mirrors().push_back(this);
}

Mirror::~Mirror() { std::erase(Mirrors(), this); }

Mirror* MirrorOf(const Path& path) {
  for (Mirror* mirror : Mirrors()) {
    if (IsWithin(path, mirror->root())) return mirror;
  }
  return nullptr;
}

std::vector<BucketCounts> CountsOfMirrors() {
  std::vector<BucketCounts> counts;
  for (const Mirror* mirror : Mirrors()) counts.push_back(mirror->Counts());
  return counts;
}

absl::Status RefreshMirrors(const Repositories& repositories, std::string_view name) {
  if (Mirrors().empty()) return absl::OkStatus();
  const auto holder = [&]() -> const Store* {
    const absl::StatusOr<const Store*> store = repositories.StoreFor(name);
    return store.ok() && (*store)->layout().Locate(name).ok() ? *store : nullptr;
  };
  if (const Store* store = holder()) {
    Mirror* mirror = MirrorOf(store->layout().root());
    return mirror == nullptr ? absl::OkStatus() : mirror->Refresh(name);
  }
  absl::Status status;
  for (Mirror* mirror : Mirrors()) status.Update(mirror->Refresh(name));
  return holder() == nullptr ? status : absl::OkStatus();
}

absl::StatusOr<Mirror::Hold> VerifyIfMirrored(const ModelFolder& model, int64_t version,
                                              const RunControl& control) {
  const auto source = model.versions.find(version);
  Mirror* mirror = source == model.versions.end() ? nullptr : MirrorOf(source->second.folder);
  if (mirror == nullptr) return nullptr;
  return mirror->Verify(model, source->second, control);
}

bool IsWithin(const Path& path, const Path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace onnxd
