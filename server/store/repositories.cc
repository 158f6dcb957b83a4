#include "server/store/repositories.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

absl::Status Prepare(const Store& store) {
  const Path& root = store.layout().root();
  ASSIGN_OR_RETURN(const FileInfo info, Stat(root));
  if (info.type == FileType::kMissing) {
    if (root.extension() == ".onnx") return absl::NotFoundError("no such file");
    std::error_code error;
    std::filesystem::create_directories(root, error);
    if (error) return Invalid("cannot create it: %s", error.message());
  }
  RETURN_IF_ERROR(store.layout().Names().status());
  return store.CheckFormat();
}

absl::Status InBoth(std::string_view name, const Store& a, const Store& b) {
  return absl::AlreadyExistsError(absl::StrFormat(
      "model %s is in two repositories, %s and %s; remove it from one", Quoted(name),
      Quoted(a.layout().root().native()), Quoted(b.layout().root().native())));
}

}  // namespace

absl::StatusOr<Repositories> Repositories::Open(const std::vector<std::string>& roots,
                                                const std::string& model_name) {
  if (!model_name.empty()) RETURN_IF_ERROR(CheckModelName(model_name));
  Repositories repositories;
  std::vector<Store>& stores = repositories.stores_;
  for (const std::string& root : roots) {
    if (absl::StrContains(root, "://")) {
      return Unsupported(
          "--model-repository %s is a URL, and only folders and s3:// are read; copy or mount the "
          "models",
          Quoted(root));
    }
    Store store(StoreLayout(root, model_name));
    RETURN_IF_ERROR(At(absl::StrCat("model repository ", Quoted(store.layout().root().native())),
                       Prepare(store)));
    const auto same_folder = [&](const Store& earlier) {
      std::error_code ignored;
      return std::filesystem::equivalent(earlier.layout().root(), store.layout().root(), ignored);
    };
    if (std::ranges::none_of(stores, same_folder)) stores.push_back(std::move(store));
  }
  return repositories;
}

std::vector<std::string> Repositories::Names() const {
  std::vector<std::string> all;
  for (const Store& store : stores_) {
    const absl::StatusOr<std::vector<std::string>> names = store.layout().Names();
    if (names.ok()) all.insert(all.end(), names->begin(), names->end());
  }
  return all;
}

absl::StatusOr<StoredModel> Repositories::Read(std::string_view name) const {
  absl::StatusOr<StoredModel> best = stores_.front().Read(name);
  const Store* holder = &stores_.front();
  for (size_t i = 1; i < stores_.size(); ++i) {
    absl::StatusOr<StoredModel> next = stores_[i].Read(name);
    if (best.ok() && next.ok()) return InBoth(name, *holder, stores_[i]);
    // An unavailable repository does not block the models of the other repositories.
    if (next.ok() || absl::IsNotFound(best.status())) {
      best = std::move(next);
      holder = &stores_[i];
    }
  }
  return best;
}

absl::StatusOr<const Store*> Repositories::StoreFor(std::string_view name) const {
  if (stores_.size() == 1) return &stores_.front();
  const Store* holder = nullptr;
  absl::Status unreadable;
  for (const Store& store : stores_) {
    const absl::Status status = store.layout().Locate(name).status();
    if (status.ok() && holder != nullptr) return InBoth(name, *holder, store);
    if (status.ok()) holder = &store;
    if (!absl::IsNotFound(status)) unreadable.Update(status);
  }
  if (holder != nullptr) return holder;
  // The model may be in the repository that cannot be read.
  RETURN_IF_ERROR(unreadable);
  return &stores_.front();
}

}  // namespace onnxd
