#include "server/store/staging.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <random>
#include <string>

#include "absl/strings/str_format.h"
#include "engine/base/status.h"

namespace onnxd {
namespace {

constexpr std::string_view kStagingPrefix = ".onnxd-staging-";
constexpr std::string_view kTrashPrefix = ".onnxd-trash-";

std::string UniqueName(std::string_view prefix) {
  std::random_device random;
  return absl::StrFormat("%s%08x%08x%08x", prefix, random(), random(), random());
}

absl::StatusOr<File> OpenLock(const Path& holder) {
  return File::Open(holder / "lock", O_RDWR | O_CREAT | O_NOFOLLOW);
}

absl::StatusOr<std::unique_ptr<StagingFolder>> TryToCreate(const Path& parent) {
  const Path holder = parent / UniqueName(kStagingPrefix);
  if (mkdir(holder.c_str(), 0777) != 0) return FileError("create a folder in", parent);
  absl::StatusOr<File> lock = OpenLock(holder);
  const absl::Status locked = lock.ok() ? lock->Lock() : lock.status();
  // Made even without the lock, so that its destructor removes the holder.
  auto folder = std::make_unique<StagingFolder>(holder, std::move(lock).value_or(File()));
  RETURN_IF_ERROR(locked);
  if (mkdir(folder->path().c_str(), 0777) != 0) return FileError("create a folder in", parent);
  return folder;
}

}  // namespace

absl::StatusOr<std::unique_ptr<StagingFolder>> StagingFolder::Create(const Path& parent) {
  // Until the folder is locked, another replica may take it for a leftover and remove it.
  for (int tries_left = 3;; --tries_left) {
    absl::StatusOr<std::unique_ptr<StagingFolder>> folder = TryToCreate(parent);
    if (!absl::IsNotFound(folder.status()) || tries_left == 0) return folder;
  }
}

StagingFolder::StagingFolder(Path holder, File lock)
    : holder_(std::move(holder)), path_(holder_ / "files"), lock_(std::move(lock)) {}

StagingFolder::~StagingFolder() {
  RemoveTree(path_);
  // NFS cannot remove a folder while a file in it is open.
  lock_ = File();
  RemoveTree(holder_);
}

absl::Status Discard(const Path& victim, const Path& parent) {
  const Path trash = parent / UniqueName(kTrashPrefix);
  if (rename(victim.c_str(), trash.c_str()) != 0) return FileError("remove", victim);
  // Until the rename is durable, a crash could bring back a folder with half of its files.
  RETURN_IF_ERROR(SyncPath(victim.parent_path()));
  RemoveTree(trash);
  return absl::OkStatus();
}

void RemoveLeftovers(const Path& parent) {
  for (const std::string& name : ListFolder(parent).value_or(std::vector<std::string>())) {
    const Path path = parent / name;
    if (name.starts_with(kTrashPrefix)) {
      RemoveTree(path);
    } else if (name.starts_with(kStagingPrefix) &&
               StatLink(path).value_or(FileInfo{}).is_folder()) {
      absl::StatusOr<File> lock = OpenLock(path);
      if (lock.ok() && lock->TryLock()) RemoveTree(path);
    }
  }
}

}  // namespace onnxd
