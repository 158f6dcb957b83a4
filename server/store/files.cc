#include "server/store/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <system_error>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

constexpr int64_t kPieceBytes = 1 << 20;
constexpr int64_t kMaxTextBytes = 64 << 20;

absl::StatusCode CodeFor(int error) {
  switch (error) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return absl::StatusCode::kResourceExhausted;
    case ENOENT:
    case ENOTDIR:
      return absl::StatusCode::kNotFound;
    case EROFS:
    case EACCES:
    case EPERM:
      return absl::StatusCode::kFailedPrecondition;
    default:
      return absl::StatusCode::kUnavailable;
  }
}

// Reading needs no disk space, so a disk-full error on a read means that the file system is
// failing.
absl::Status AsReadError(const absl::Status& error) {
  return absl::IsResourceExhausted(error) ? absl::UnavailableError(error.message()) : error;
}

int64_t Nanoseconds(const timespec& time) {
  // A file can have any timestamp, and one after the year 2262 wraps around.
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

absl::StatusOr<FileInfo> Describe(const Path& path, int (*stat_call)(const char*, struct stat*)) {
  struct stat info{};
  if (stat_call(path.c_str(), &info) != 0) {
    if (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG) return FileInfo{};
    return AsReadError(FileError("examine", path));
  }
  return FileInfo{
      .type = S_ISREG(info.st_mode)   ? FileType::kFile
              : S_ISDIR(info.st_mode) ? FileType::kFolder
              : S_ISLNK(info.st_mode) ? FileType::kLink
                                      : FileType::kOther,
      .bytes = info.st_size,
      .device = info.st_dev,
      .inode = info.st_ino,
      .modified_ns = Nanoseconds(info.st_mtim),
      .status_changed_ns = Nanoseconds(info.st_ctim),
      .attributes = absl::HashOf(info.st_mode, info.st_uid, info.st_gid, info.st_nlink)};
}

}  // namespace

absl::Status FileError(std::string_view action, const Path& path) {
  const int error = errno;
  return {CodeFor(error),
          absl::StrCat("cannot ", action, " ", Quoted(path.filename().native()), ": ",
                       std::generic_category().message(error),
                       error == ENOSPC || error == EDQUOT ? " (the disk is full)" : "")};
}

absl::StatusOr<FileInfo> Stat(const Path& path) { return Describe(path, stat); }

absl::StatusOr<FileInfo> StatLink(const Path& path) { return Describe(path, lstat); }

absl::StatusOr<File> File::Open(const Path& path, int flags) {
  File file;
  file.path_ = path;
  file.fd_ = open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666);
  if (file.fd_ < 0) return FileError((flags & O_CREAT) != 0 ? "create" : "open", path);
  return file;
}

File::~File() {
  if (fd_ >= 0) close(fd_);
}

absl::Status File::Write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(fd_, bytes.data(), bytes.size()));
    if (written < 0) return FileError("write", path_);
    bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() {
  // Some network file systems have no way to sync a folder, and no need to.
  return fsync(fd_) == 0 || errno == EINVAL ? absl::OkStatus() : FileError("sync", path_);
}

absl::Status File::Close() {
  // The descriptor is gone even if this fails.
  return close(std::exchange(fd_, -1)) == 0 ? absl::OkStatus() : FileError("write", path_);
}

absl::Status File::Lock() {
  return TEMP_FAILURE_RETRY(flock(fd_, LOCK_EX)) == 0 ? absl::OkStatus() : FileError("lock", path_);
}

bool File::TryLock() { return flock(fd_, LOCK_EX | LOCK_NB) == 0; }

absl::Status ReadInPieces(const Path& path,
                          absl::FunctionRef<absl::Status(std::string_view)> consume) {
  const absl::StatusOr<File> file = File::Open(path, O_RDONLY);
  if (!file.ok()) return AsReadError(file.status());
  struct stat info{};
  if (fstat(file->fd(), &info) != 0) return AsReadError(FileError("read", path));
  if (!S_ISREG(info.st_mode)) {
    return Invalid("%s is not a regular file", Quoted(path.filename().native()));
  }
  std::string piece(std::clamp<int64_t>(info.st_size, 512, kPieceBytes), '\0');
  while (true) {
    const ssize_t size = TEMP_FAILURE_RETRY(read(file->fd(), piece.data(), piece.size()));
    if (size < 0) return AsReadError(FileError("read", path));
    if (size == 0) return absl::OkStatus();
    RETURN_IF_ERROR(consume(std::string_view(piece.data(), size)));
  }
}

absl::StatusOr<std::string> ReadFile(const Path& path, int64_t max_bytes) {
  std::string bytes;
  RETURN_IF_ERROR(ReadInPieces(path, [&](std::string_view piece) {
    if (std::ssize(bytes) + std::ssize(piece) > max_bytes) {
      return Invalid("%s is larger than %s", Quoted(path.filename().native()),
                     HumanBytes(max_bytes));
    }
    bytes += piece;
    return absl::OkStatus();
  }));
  return bytes;
}

absl::Status WriteFile(const Path& path, std::string_view bytes) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_WRONLY | O_CREAT | O_TRUNC));
  RETURN_IF_ERROR(file.Write(bytes));
  return file.Close();
}

absl::StatusOr<std::string> CleanText(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF") ||
      bytes.find('\0') != std::string_view::npos) {
    return Invalid("expected UTF-8 text, but this is UTF-16 or binary; save it as UTF-8");
  }
  return absl::StrReplaceAll(absl::StripPrefix(bytes, "\xEF\xBB\xBF"),
                             {{"\r\n", "\n"}, {"\r", "\n"}});
}

absl::StatusOr<std::string> ReadTextFile(const Path& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxTextBytes));
  return CleanText(bytes);
}

absl::Status SyncPath(const Path& path) {
  // A bare file name has the empty path for its parent.
  ASSIGN_OR_RETURN(File file, File::Open(path.empty() ? "." : path, O_RDONLY));
  return file.Sync();
}

absl::Status EnsureFolder(const Path& path) {
  if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) return FileError("create", path);
  // Sync even if the folder existed: the call that created it may have failed to sync.
  return SyncPath(path.parent_path());
}

absl::Status ReplaceFile(const Path& path, std::string_view bytes, const Path& scratch) {
  RETURN_IF_ERROR(WriteFile(scratch, bytes));
  RETURN_IF_ERROR(SyncPath(scratch));
  if (rename(scratch.c_str(), path.c_str()) != 0) return FileError("replace", path);
  return SyncPath(path.parent_path());
}

bool IsFile(const Path& path) { return Stat(path).value_or(FileInfo{}).is_file(); }

bool IsFolder(const Path& path) { return Stat(path).value_or(FileInfo{}).is_folder(); }

absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path) {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  if (folder == nullptr) return AsReadError(FileError("list", path));
  std::vector<std::string> names;
  while (true) {
    errno = 0;
    const dirent* entry = readdir(folder.get());
    if (entry == nullptr) break;
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  if (errno != 0) return AsReadError(FileError("list", path));
  std::ranges::sort(names);
  return names;
}

void RemoveTree(const Path& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

}  // namespace onnxd
