#include "server/sources/s3/cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <ranges>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/manifest.h"

namespace onnxd::s3 {
namespace {

// The index is one of these lines, and then a line for each file: SHA-256, size, ETag and path.
constexpr std::string_view kComplete = "onnxd cache 1, complete";
constexpr std::string_view kPartial = "onnxd cache 1, partial";
constexpr int64_t kMaxIndexBytes = 1 << 30;
constexpr int kMaxProcesses = 256;

// Puts `from` in the place of `to`, and what was there at `from` or `spare`. Either may be missing.
absl::Status Swap(const Path& from, const Path& to, const Path& spare) {
  RETURN_IF_ERROR(MakeFolders(to.parent_path()));
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE) == 0) {
    return absl::OkStatus();
  }
  // Some file systems, such as NFS, cannot exchange.
  if (rename(to.c_str(), spare.c_str()) != 0 && errno != ENOENT) return FileError("replace", to);
  if (rename(from.c_str(), to.c_str()) != 0 && errno != ENOENT) return FileError("replace", to);
  return absl::OkStatus();
}

bool HasVersions(const CachedFiles& files) {
  return std::ranges::any_of(std::views::keys(files), IsInVersionOfModel);
}

}  // namespace

absl::Status MakeFolders(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  errno = error.value();
  return error ? FileError("create", path) : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Cache>> Cache::Open(const Path& parent, std::string_view identity,
                                                   std::string_view name) {
  Sha256 hash;
  hash.Add(identity);
  const std::string stem = "s3-" + hash.Hex().substr(0, 16);
  auto cache = std::make_unique<Cache>();
  for (int slot = 0; slot < kMaxProcesses; ++slot) {
    cache->folder_ = parent / absl::StrCat(stem, "-", slot);
    RETURN_IF_ERROR(MakeFolders(cache->folder_));
    ASSIGN_OR_RETURN(cache->lock_, File::Open(cache->folder_ / "lock", O_RDWR | O_CREAT));
    if (!cache->lock_.TryLock()) continue;
    cache->root_ = cache->folder_ / "files" / name;
    RemoveTree(cache->folder_ / "scratch");
    RETURN_IF_ERROR(MakeFolders(cache->folder_ / "scratch"));
    RETURN_IF_ERROR(MakeFolders(cache->root_));
    const absl::MutexLock lock(cache->mutex_);
    cache->ReadIndex();
    cache->RemoveStrays("");
    return cache;
  }
  return absl::FailedPreconditionError("cannot lock a folder in it");
}

void Cache::ReadIndex() {
  const std::string text = ReadFile(folder_ / "index", kMaxIndexBytes).value_or("");
  const std::vector<std::string_view> lines = absl::StrSplit(text, '\n');
  if ((lines[0] != kComplete && lines[0] != kPartial) || !lines.back().empty()) return;
  Listing listing;
  std::map<std::string, std::string> hashes;
  for (size_t i = 1; i + 1 < lines.size(); ++i) {
    const std::vector<std::string> fields = absl::StrSplit(lines[i], absl::MaxSplits(' ', 3));
    if (fields.size() != 4 || !absl::SimpleAtoi(fields[1], &listing[fields[3]].bytes)) return;
    listing[fields[3]].etag = fields[2];
    hashes[fields[3]] = fields[0];
  }
  std::vector<std::string> ignored;
  for (const auto& [group, objects] : GroupKeys(listing, ignored)) {
    for (const auto& [path, object] : objects) groups_[group][path] = {object, hashes[path]};
  }
  complete_ = lines[0] == kComplete && ignored.empty();
}

void Cache::RemoveStrays(const std::string& folder) {
  for (const std::string& name : ListFolder(root_ / folder).value_or(std::vector<std::string>())) {
    const FileInfo info = StatLink(root_ / folder / name).value_or(FileInfo{});
    const std::string path = absl::StrCat(folder, name, info.is_folder() ? "/" : "");
    if (info.is_folder()) RemoveStrays(path);
    const auto group = groups_.find(GroupOf(path));
    if (group != groups_.end() && group->second.contains(path)) continue;
    // A folder that still holds files stays.
    std::error_code ignored;
    std::filesystem::remove(root_ / folder / name, ignored);
  }
}

std::set<std::string> Cache::GroupNames() const {
  const absl::MutexLock lock(mutex_);
  const auto names = std::views::keys(groups_);
  return {names.begin(), names.end()};
}

CachedFiles Cache::Files(const std::string& group) const {
  const absl::MutexLock lock(mutex_);
  const auto found = groups_.find(group);
  return found == groups_.end() ? CachedFiles{} : found->second;
}

bool Cache::IsIntact(const std::string& path, const CachedFile& file,
                     const RunControl& control) const {
  if (file.sha256.empty()) return false;
  Sha256 hash;
  const absl::Status read = ReadInPieces(root_ / path, [&](std::string_view piece) {
    hash.Add(piece);
    return control.Check();
  });
  return read.ok() && hash.Hex() == file.sha256;
}

Path Cache::NewScratchPath() { return folder_ / "scratch" / absl::StrCat(++scratch_paths_); }

absl::Status Cache::Commit(const std::string& group, const Listing& wanted,
                           const CachedFiles& staged, const Path& scratch,
                           const RunControl& control) {
  const absl::MutexLock lock(mutex_);
  const auto is_free = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !held_.contains(group) && !held_.contains("");
  };
  while (!mutex_.AwaitWithTimeout(absl::Condition(&is_free), absl::Milliseconds(50))) {
    RETURN_IF_ERROR(control.Check());
  }
  const CachedFiles before = groups_.contains(group) ? groups_[group] : CachedFiles{};
  CachedFiles after;
  for (const std::string& path : std::views::keys(wanted)) {
    after[path] = staged.contains(path) ? staged.at(path) : before.at(path);
  }

  // A unit is swapped in one step. A model's other versions are left alone, so they do not reload.
  const int depth = !group.empty() && HasVersions(before) && HasVersions(after) ? 2 : 1;
  const auto unit_of = [&](const std::string& path) {
    return IsRecord(path) ? path : std::string(Leading(path, depth));
  };
  std::set<std::string> units;
  for (const std::string& path : std::views::keys(staged)) units.insert(unit_of(path));
  for (const std::string& path : std::views::keys(before)) {
    if (!after.contains(path)) units.insert(unit_of(path));
  }
  // The key that marks the model's own folder changes nothing in it.
  if (depth == 2) units.erase(group);

  for (const std::string& path : std::views::keys(after)) {
    if (staged.contains(path) || !units.contains(unit_of(path))) continue;
    RETURN_IF_ERROR(MakeFolders((scratch / path).parent_path()));
    if (!path.ends_with('/') && link((root_ / path).c_str(), (scratch / path).c_str()) != 0) {
      return FileError("link", path);
    }
  }
  // Pins and configs come before the versions that they govern, and removals come last.
  const auto rank = [&](const std::string& unit) {
    return IsFile(scratch / unit) ? 0 : IsFolder(scratch / unit) ? 1 : 2;
  };
  std::multimap<int, std::string> ordered;
  for (const std::string& unit : units) ordered.emplace(rank(unit), unit);
  RETURN_IF_ERROR(MakeFolders(scratch));
  int removed = 0;
  for (const std::string& unit : std::views::values(ordered)) {
    RETURN_IF_ERROR(
        Swap(scratch / unit, root_ / unit, scratch / absl::StrCat(".onnxd-old-", ++removed)));
  }
  groups_[group] = std::move(after);
  if (wanted.empty()) groups_.erase(group);
  unsaved_ = true;
  return absl::OkStatus();
}

std::shared_ptr<void> Cache::Hold(const std::string& group) {
  const absl::MutexLock lock(mutex_);
  return {nullptr, [this, held = held_.insert(group)](void*) {
            const absl::MutexLock release_lock(mutex_);
            held_.erase(held);
          }};
}

absl::Status Cache::Repair(const std::string& path, const CachedFile& file, const Path& scratch) {
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(MakeFolders((root_ / path).parent_path()));
  if (rename(scratch.c_str(), (root_ / path).c_str()) != 0) return FileError("replace", path);
  groups_[GroupOf(path)][path] = file;
  unsaved_ = true;
  return absl::OkStatus();
}

absl::Status Cache::Save(bool now_complete) {
  const absl::MutexLock lock(mutex_);
  if (now_complete && !complete_.exchange(true)) unsaved_ = true;
  if (!unsaved_) return absl::OkStatus();
  std::string text = absl::StrCat(complete_ ? kComplete : kPartial, "\n");
  for (const CachedFiles& files : std::views::values(groups_)) {
    for (const auto& [path, file] : files) {
      absl::StrAppend(&text, file.sha256, " ", file.object.bytes, " ", file.object.etag, " ", path,
                      "\n");
    }
  }
  RETURN_IF_ERROR(ReplaceFile(folder_ / "index", text, folder_ / "index.next"));
  unsaved_ = false;
  return absl::OkStatus();
}

}  // namespace onnxd::s3
