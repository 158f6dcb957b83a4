#include "server/store/used_files.h"

#include <algorithm>

namespace onnxd {
namespace {

bool ContentDiffers(const FileInfo& a, const FileInfo& b) {
  if (a.inode != b.inode || a.bytes != b.bytes || a.modified_ns != b.modified_ns) return true;
  // `cp -p` can rewrite a file and put its old time back, but not its status change time. The
  // status change time also moves with a chmod, a chown or a backup's hard link, which leave the
  // content alone.
  return a.status_changed_ns != b.status_changed_ns && a.attributes == b.attributes;
}

}  // namespace

absl::StatusOr<FileInfo> UsedFiles::Add(const Path& path) {
  absl::StatusOr<FileInfo> info = Stat(path);
  files_.try_emplace(path, Fingerprint{info.value_or(FileInfo{})});
  return info;
}

void UsedFiles::AddListing(const Path& folder, const FileInfo& info) {
  files_[folder] = {.info = info, .is_listing = true};
}

void UsedFiles::Move(const Path& from, const Path& to) {
  std::map<Path, Fingerprint> moved;
  for (const auto& [path, fingerprint] : files_) {
    const bool inside = std::ranges::mismatch(from, path).in1 == from.end();
    moved.emplace(inside ? to / path.lexically_relative(from) : path, fingerprint);
  }
  files_ = std::move(moved);
}

bool UsedFiles::Changed() const {
  return std::ranges::any_of(files_, [](const auto& file) {
    const auto& [before, is_listing] = file.second;
    const absl::StatusOr<FileInfo> now = Stat(file.first);
    if (!now.ok()) return false;
    if (now->type != before.type) return true;
    return (now->is_file() || is_listing) && ContentDiffers(*now, before);
  });
}

void UsedFiles::AddDependency(std::function<bool()> changed) {
  dependencies_.push_back(std::move(changed));
}

bool UsedFiles::DependencyChanged() const {
  return std::ranges::any_of(dependencies_, [](const auto& changed) { return changed(); });
}

}  // namespace onnxd
