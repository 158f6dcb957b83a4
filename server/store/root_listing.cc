#include "server/store/root_listing.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "server/store/export_folder.h"
#include "server/store/graph_choice.h"
#include "server/store/manifest.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

// The root's stat data does not reflect changes in subfolders or symlink targets, so cached
// listings expire.
constexpr std::chrono::seconds kMaxAge{1};

// Two changes within one tick of the file system's clock leave the same fingerprint. So a listing
// is reused only if it was made at least one tick after the fingerprint was first seen.
std::chrono::milliseconds TimestampGranularity(const FileInfo& info) {
  const bool whole_seconds = info.status_changed_ns % 1'000'000'000 == 0;
  return std::chrono::milliseconds(whole_seconds ? 2000 : 20);
}

absl::Status OutOfReach(std::string_view why) {
  return absl::UnavailableError(absl::StrCat("the model repository is out of reach: ", why));
}

// Whether the graphs are Optimum's set for generation, and `model_name` names the set and not one
// of them.
bool IsNamedSet(const std::vector<std::string>& graphs, std::string_view model_name) {
  if (model_name.empty() || graphs.size() < 2) return false;
  if (std::ranges::binary_search(graphs, absl::StrCat(model_name, ".onnx"))) return false;
  return IsGenerationGraph(ChooseGraph(graphs, "", "").value_or(""));
}

// Graphs at the top of a root are each a model. So only onnx/, onnxd.json, or a name for a set of
// graphs makes it one export.
absl::StatusOr<bool> IsOneExport(const Path& root, const std::vector<std::string>& names,
                                 bool is_named_set) {
  if (is_named_set || std::ranges::binary_search(names, kGraphSettingFile)) {
    return IsExportFolder(root);
  }
  if (!std::ranges::binary_search(names, kGraphFolder)) return false;
  ASSIGN_OR_RETURN(const bool has_graphs, HoldsGraph(root / kGraphFolder));
  if (!has_graphs) return false;
  return IsExportFolder(root);
}

// `was_one_model` is the previous answer, which is kept if an I/O error prevents deciding.
RootListing Classify(const Path& root, const std::vector<std::string>& names,
                     std::string_view model_name, bool was_one_model) {
  RootListing listing;
  const bool has_records = std::ranges::binary_search(names, kRecordPrefix);
  for (const std::string& name : names) {
    if (name.starts_with('.')) continue;
    const absl::StatusOr<FileInfo> info = Stat(root / name);
    const bool is_folder =
        info.ok() ? info->is_folder() : !HasOnnxSuffix(name) && name != kConfigFile;
    if (is_folder) {
      listing.folders.push_back(name);
    } else if (HasOnnxSuffix(name) && (!info.ok() || info->is_file())) {
      listing.onnx_files.push_back(name);
    }
    if (has_records || listing.one_model) continue;
    if (name == kConfigFile) {
      listing.one_model = !is_folder;
    } else if (VersionOfFolder(name) && (is_folder || info->type == FileType::kMissing)) {
      // A numeric folder that holds a graph is a version folder, so the root is one
      // model. Otherwise it may be a model named "1".
      const absl::StatusOr<std::vector<std::string>> graphs = ListGraphs(root / name);
      listing.one_model = graphs.ok() ? !graphs->empty() : was_one_model;
    }
  }
  if (!has_records && !listing.one_model) {
    listing.one_model = IsOneExport(root, names, IsNamedSet(listing.onnx_files, model_name))
                            .value_or(was_one_model);
  }
  return listing;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const RootListing>> RootLister::Get(bool may_reuse) {
  const Clock::time_point start = Clock::now();
  const absl::StatusOr<FileInfo> info = Stat(root_);
  if (!info.ok()) return OutOfReach(info.status().message());
  if (info->type == FileType::kMissing) return OutOfReach("it is missing");
  if (info->is_file()) return std::make_shared<const RootListing>(RootListing{.one_model = true});
  bool was_one_model = false;
  {
    const absl::MutexLock lock(mutex_);
    if (may_reuse && *info == info_ && start < reusable_until_) return listing_;
    was_one_model = listing_ != nullptr && listing_->one_model;
  }

  const absl::StatusOr<std::vector<std::string>> names = ListFolder(root_);
  if (!names.ok()) return OutOfReach(names.status().message());
  auto listing =
      std::make_shared<const RootListing>(Classify(root_, *names, model_name_, was_one_model));

  const absl::MutexLock lock(mutex_);
  if (names->empty() && had_entries_ &&
      std::pair(info->device, info->inode) != std::pair(info_.device, info_.inode)) {
    return OutOfReach("an empty folder has taken its place; is its volume mounted?");
  }
  had_entries_ = !names->empty();
  if (std::exchange(info_, *info) != *info) unchanged_since_ = Clock::now();
  reusable_until_ =
      start - unchanged_since_ >= TimestampGranularity(*info) ? start + kMaxAge : start;
  listing_ = listing;
  return listing;
}

}  // namespace onnxd
