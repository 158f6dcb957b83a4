#include "server/sources/pull_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

// It starts with kRecordPrefix, so no file of a hub can have this name.
constexpr std::string_view kRecords = ".onnxd-pull";
constexpr std::string_view kPartSuffix = ".part";

absl::Status MakeFolders(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (!error) return absl::OkStatus();
  return Invalid("cannot create %s: %s. --output-dir names another folder", Quoted(path.native()),
                 error.message());
}

}  // namespace

absl::StatusOr<PullFolder> PullFolder::Open(const Path& path) {
  RETURN_IF_ERROR(MakeFolders(path));
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListFolder(path));
  if (!entries.empty() && !std::ranges::binary_search(entries, kRecords)) {
    return Invalid("the folder %s holds other files. --output-dir names another",
                   Quoted(path.native()));
  }
  PullFolder folder;
  folder.path_ = path;
  folder.records_ = path / kRecords;
  RETURN_IF_ERROR(MakeFolders(folder.records_));
  ASSIGN_OR_RETURN(folder.lock_, File::Open(folder.records_ / "lock", O_RDWR | O_CREAT));
  if (!folder.lock_.TryLock()) return Invalid("another pull is filling %s", Quoted(path.native()));
  const std::string list = ReadTextFile(folder.records_ / "files").value_or("");
  for (const std::string_view name : absl::StrSplit(list, '\n')) {
    if (const auto clean = CleanRelativePath(name); clean.ok()) folder.owned_.insert(*clean);
  }
  return folder;
}

absl::Status PullFolder::Download(const std::string& name, const Hub& hub, const HubFile& file,
                                  absl::FunctionRef<void(int64_t)> progress) {
  RETURN_IF_ERROR(Claim(name));
  if (HasContentOf(path_ / name, file)) return absl::OkStatus();
  // Named by its hash, so that a download never goes on with another revision's bytes.
  const Path part = records_ / absl::StrCat(file.hash, kPartSuffix);
  RETURN_IF_ERROR(hub.Download(file, part, progress));
  if (rename(part.c_str(), (path_ / name).c_str()) != 0) return FileError("write", name);
  return absl::OkStatus();
}

absl::Status PullFolder::Write(const std::string& name, std::string_view content) {
  RETURN_IF_ERROR(Claim(name));
  return ReplaceFile(path_ / name, content, records_ / "next");
}

absl::Status PullFolder::Finish() {
  for (const std::string& name : owned_) {
    if (!current_.contains(name) && unlink((path_ / name).c_str()) != 0 && errno != ENOENT) {
      return FileError("remove", name);
    }
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> records, ListFolder(records_));
  for (const std::string& name : records) {
    if (name.ends_with(kPartSuffix)) unlink((records_ / name).c_str());
  }
  owned_ = current_;
  return SaveList();
}

absl::Status PullFolder::Claim(const std::string& name) {
  if (!owned_.contains(name)) {
    ASSIGN_OR_RETURN(const FileInfo info, StatLink(path_ / name));
    if (info.type != FileType::kMissing) {
      return Invalid("%s was not written by a pull, and is in the way",
                     Quoted((path_ / name).native()));
    }
    owned_.insert(name);
    RETURN_IF_ERROR(SaveList());
  }
  current_.insert(name);
  return MakeFolders((path_ / name).parent_path());
}

absl::Status PullFolder::SaveList() const {
  return ReplaceFile(records_ / "files", absl::StrJoin(owned_, "\n"), records_ / "next");
}

}  // namespace onnxd
