#include "server/sources/s3/mirrors.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <future>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/sources/network_settings.h"
#include "server/sources/s3/bucket_mirror.h"
#include "server/store/names.h"

namespace onnxd::s3 {
namespace {

absl::StatusOr<Path> CacheFolder(const MirrorOptions& options) {
  std::string given = options.cache_folder;
  if (given.empty()) given = EnvironmentValue("TRITON_AWS_MOUNT_DIRECTORY");
  if (!given.empty()) return Path(given);
  const std::string temporary = EnvironmentValue("TMPDIR");
  Path folder =
      Path(temporary.empty() ? "/tmp" : temporary) / absl::StrCat("onnxd-cache-", geteuid());
  // Anyone could have made a folder of this name, and filled it.
  mkdir(folder.c_str(), S_IRWXU);
  struct stat info{};
  if (lstat(folder.c_str(), &info) == 0 && S_ISDIR(info.st_mode) && info.st_uid == geteuid() &&
      (info.st_mode & S_IWOTH) == 0) {
    return folder;
  }
  return Invalid("cannot make %s a private folder; set --cache-folder", Quoted(folder.native()));
}

// A repository that is one model is named after its folder.
std::string FolderName(const Location& location) {
  const std::string name = (Path(location.bucket) / location.prefix).parent_path().filename();
  return CheckModelName(name).ok() ? name : "model";
}

}  // namespace

Mirrors::Mirrors() = default;

Mirrors::~Mirrors() { Stop(); }

absl::Status Mirrors::Add(std::string& root, const MirrorOptions& options) {
  if (!root.starts_with(kScheme)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Location location, Location::Parse(root));
  ASSIGN_OR_RETURN(Client client, Client::Create(location.endpoint));
  const std::string identity =
      absl::StrCat(client.endpoint().Origin(), "/", location.bucket, "/", location.prefix);
  const size_t index = std::ranges::find(identities_, identity) - identities_.begin();
  if (index == mirrors_.size()) {
    ASSIGN_OR_RETURN(const Path parent, CacheFolder(options));
    absl::StatusOr<std::unique_ptr<Cache>> cache =
        Cache::Open(parent, identity, FolderName(location));
    RETURN_IF_ERROR(At("the cache folder " + Quoted(parent.native()), cache.status()));
    mirrors_.push_back(std::make_unique<BucketMirror>(
        root, std::make_unique<Bucket>(location, std::move(client)), *std::move(cache), options));
    identities_.push_back(identity);
  }
  root = mirrors_[index]->root();
  return absl::OkStatus();
}

absl::Status Mirrors::Start() {
  std::vector<std::future<absl::Status>> starts;
  starts.reserve(mirrors_.size());
  for (const std::unique_ptr<BucketMirror>& mirror : mirrors_) {
    starts.push_back(std::async(std::launch::async, [&] {
      absl::Status status = At("model repository " + mirror->url(), mirror->Start());
      if (!status.ok()) Stop();
      return status;
    }));
  }
  absl::Status first;
  for (std::future<absl::Status>& start : starts) {
    const absl::Status status = start.get();
    // One that was cancelled says nothing of the cause.
    if (first.ok() || (absl::IsCancelled(first) && !status.ok())) first = status;
  }
  return first;
}

void Mirrors::Stop() {
  for (const std::unique_ptr<BucketMirror>& mirror : mirrors_) mirror->Stop();
}

}  // namespace onnxd::s3
