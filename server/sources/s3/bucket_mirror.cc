#include "server/sources/s3/bucket_mirror.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/store/names.h"
#include "server/store/store.h"

namespace onnxd::s3 {
namespace {

constexpr size_t kGroupsAtOnce = 4;
// Smaller files are always fetched, since configs are read before any load.
constexpr int64_t kMinPlaceholderBytes = 1 << 20;

const Listing& ObjectsOf(const Groups& groups, const std::string& name) {
  static const auto& none = *new Listing;
  const auto found = groups.find(name);
  return found == groups.end() ? none : found->second;
}

bool IsManifest(const std::string& path) { return Path(path).filename() == kManifestFile; }

// Adds the hashes of the manifest at `path` under `root`, by their files' paths under `root`. A
// malformed manifest is left for the load to report.
void AddHashes(const Path& root, const std::string& path, Manifest& hashes) {
  const Path folder = Path(path).parent_path();
  for (const auto& [file, hash] : ReadManifest(root / folder).value_or(Manifest{})) {
    hashes[folder / file] = hash;
  }
}

absl::Status MakePlaceholder(const Path& file, int64_t bytes) {
  RETURN_IF_ERROR(WriteFile(file, ""));
  return truncate(file.c_str(), bytes) == 0 ? absl::OkStatus() : FileError("create", file);
}

// Whether loading the version may read the file at `path` under `root`.
bool MayRead(const ModelFolder& model, const VersionSource& version, const Path& root,
             const std::string& path) {
  const Path file = root / path;
  if (version.folder == root && version.loose_file != root && file != version.loose_file) {
    // A graph at the top may have external data anywhere, but not in other models.
    return !IsInVersionOfModel(path) && (file.parent_path() != root || !HasOnnxSuffix(path));
  }
  if (IsWithin(file, version.folder)) return true;
  const auto holds_file = [&](const VersionSource& other) { return IsWithin(file, other.folder); };
  return !model.folder.empty() && IsWithin(file, model.folder) &&
         std::ranges::none_of(std::views::values(model.versions), holds_file);
}

}  // namespace

BucketMirror::BucketMirror(std::string url, std::unique_ptr<Bucket> bucket,
                           std::unique_ptr<Cache> cache, MirrorOptions options)
    : Mirror(std::move(url), cache->root()),
      bucket_(std::move(bucket)),
      cache_(std::move(cache)),
      options_(std::move(options)) {}

absl::Status BucketMirror::Start() {
  const absl::MutexLock lock(sync_mutex_);
  if (const absl::Status status = SyncUntilSettled(); absl::IsUnavailable(status)) {
    if (const absl::Status cached = CheckCache(); !cached.ok()) {
      return absl::UnavailableError(absl::StrCat(status.message(), "; ", cached.message()));
    }
    spdlog::warn("{}: {}; serving the cache", url(), status.message());
  } else {
    RETURN_IF_ERROR(status);
    if (options_.exit_on_error && !failures_.empty()) return failures_.begin()->second.status;
    if (last_listed_.value_or(Groups{}).empty()) spdlog::warn("{} holds no files", url());
  }
  RETURN_IF_ERROR(Store(StoreLayout(root(), "")).CheckFormat());
  if (options_.poll_interval.count() > 0) poller_ = std::jthread([this] { Poll(); });
  return absl::OkStatus();
}

BucketCounts BucketMirror::Counts() const {
  return {.url = url(),
          .reachable = reachable_,
          .downloaded_bytes = bucket_->downloaded_bytes(),
          .failed_downloads = bucket_->failed_downloads()};
}

absl::Status BucketMirror::CheckCache() const {
  if (!cache_->complete()) return absl::NotFoundError("the cache has no copy of it");
  for (const std::string& group : cache_->GroupNames()) {
    for (const auto& [path, file] : cache_->Files(group)) {
      if (file.sha256.empty() || cache_->IsIntact(path, file, control_)) continue;
      return absl::DataLossError(absl::StrCat("the cache's ", Quoted(path), " is damaged"));
    }
  }
  return absl::OkStatus();
}

void BucketMirror::Poll() {
  absl::Status last;
  while (Pause(options_.poll_interval, control_).ok()) {
    const absl::MutexLock lock(sync_mutex_);
    const absl::Status status = Sync().status();
    if (stopping_ || status.code() == last.code()) continue;
    last = status;
    status.ok() ? spdlog::info("{} can be read again", url())
                : spdlog::warn("{}: {}; its models stay as they are", url(), status.message());
  }
}

absl::Status BucketMirror::Refresh(std::string_view name) {
  const absl::MutexLock lock(sync_mutex_);
  const std::string group = cache_->Files(std::string(name)).empty() &&
                                    StoreLayout(root(), "").IsOneModel().value_or(false)
                                ? ""
                                : std::string(name);
  failures_.erase(group);
  absl::Status status = SyncUntilSettled();
  if (status.ok() && failures_.contains(group)) status = failures_[group].status;
  // The caller is not at fault, whatever S3's code was.
  return status.ok() ? status : absl::UnavailableError(At(url(), status).message());
}

absl::Status BucketMirror::SyncUntilSettled() {
  constexpr int kListings = 8;
  constexpr std::chrono::milliseconds kGap{250};
  for (int listings = 1;; ++listings) {
    ASSIGN_OR_RETURN(const std::set<std::string> unsettled, Sync());
    if (unsettled.empty()) return absl::OkStatus();
    if (listings == kListings) {
      for (const std::string& group : unsettled) {
        failures_[group] = {.status = absl::AbortedError(
                                absl::StrCat("the files of ", Quoted(group), " keep changing"))};
        spdlog::warn("{}: {}", url(), failures_[group].status.message());
      }
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(Pause(kGap, control_));
  }
}

absl::StatusOr<std::set<std::string>> BucketMirror::Sync() {
  constexpr size_t kShown = 10;
  std::vector<Reservation> memory;
  const absl::StatusOr<Listing> listing = bucket_->List(control_, memory);
  reachable_ = listing.ok();
  RETURN_IF_ERROR(listing.status());
  std::vector<std::string> ignored;
  Groups listed = GroupKeys(*listing, ignored);
  if (ignored != last_ignored_) {
    for (const std::string& reason : ignored | std::views::take(kShown)) {
      spdlog::warn("{}: a key is ignored: {}", url(), reason);
    }
    last_ignored_ = std::move(ignored);
  }
  std::erase_if(failures_, [&](const auto& failure) {
    return failure.second.objects != ObjectsOf(listed, failure.first);
  });

  std::set<std::string> names = cache_->GroupNames();
  for (const std::string& name : std::views::keys(listed)) names.insert(name);
  std::set<std::string> unsettled;
  std::vector<std::string> due;
  for (const std::string& name : names) {
    const Listing& objects = ObjectsOf(listed, name);
    const CachedFiles cached = cache_->Files(name);
    const auto is_current = [&](const auto& each) {
      return IsCurrent(each.first, each.second, cached);
    };
    if (objects.size() == cached.size() && std::ranges::all_of(objects, is_current)) continue;
    if (!last_listed_ || ObjectsOf(*last_listed_, name) != objects) {
      unsettled.insert(name);
    } else if (!failures_.contains(name) || Clock::now() >= failures_[name].next_try) {
      due.push_back(name);
    }
  }
  absl::Status status = UpdateGroups(due, listed);
  last_listed_ = std::move(listed);
  listing_memory_ = std::move(memory);
  status.Update(cache_->Save(/*now_complete=*/status.ok() && unsettled.empty()));
  RETURN_IF_ERROR(status);
  return unsettled;
}

absl::Status BucketMirror::UpdateGroups(const std::vector<std::string>& names,
                                        const Groups& listed) {
  std::vector<std::optional<absl::Status>> results(names.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < names.size(); i = next++) {
      const absl::Status status = UpdateGroup(names[i], ObjectsOf(listed, names[i]));
      // In an outage each further group would only wait for its own time-outs.
      if (absl::IsUnavailable(status) || stopping_) next = names.size();
      results[i] = status;
    }
  };
  std::vector<std::future<void>> workers(std::min(names.size(), kGroupsAtOnce));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
  for (std::future<void>& worker : workers) worker.get();
  RETURN_IF_ERROR(control_.Check());

  absl::Status outage;
  for (size_t i = 0; i < names.size(); ++i) {
    const std::optional<absl::Status>& result = results[i];
    if (!result) continue;
    if (result->ok()) {
      failures_.erase(names[i]);
      continue;
    }
    Failure& failure = failures_[names[i]];
    failure.objects = ObjectsOf(listed, names[i]);
    failure.status = *result;
    failure.next_try = Clock::now() + options_.poll_interval * (1 << std::min(failure.count++, 5));
    if (absl::IsUnavailable(*result)) outage.Update(*result);
    spdlog::error("{}: {}", url(), result->message());
  }
  return outage;
}

bool BucketMirror::IsCurrent(const std::string& path, const Object& object,
                             const CachedFiles& cached) const {
  const auto found = cached.find(path);
  if (found == cached.end() || found->second.object != object) return false;
  if (path.ends_with('/')) return IsFolder(root() / path);
  // A record is read before any load.
  if (IsRecord(path)) return cache_->IsIntact(path, found->second, control_);
  const FileInfo info = Stat(root() / path).value_or(FileInfo{});
  return info.is_file() && info.bytes == object.bytes;
}

absl::Status BucketMirror::UpdateGroup(const std::string& group, const Listing& objects) const {
  const CachedFiles cached = cache_->Files(group);
  const Path scratch = cache_->NewScratchPath();
  const absl::Cleanup remove_scratch = [&] { RemoveTree(scratch); };
  // Manifests come first, for their hashes.
  std::vector<std::pair<std::string, Object>> ordered(objects.begin(), objects.end());
  std::ranges::stable_partition(ordered, [](const auto& each) { return IsManifest(each.first); });
  Manifest hashes;
  CachedFiles staged;
  for (const auto& [path, object] : ordered) {
    const bool is_current = IsCurrent(path, object, cached);
    if (!is_current) {
      RETURN_IF_ERROR(MakeFolders((scratch / path).parent_path()));
      CachedFile& file = staged[path] = {.object = object};
      if (path.ends_with('/')) continue;
      const bool was_fetched = cached.contains(path) && !cached.at(path).sha256.empty();
      if (options_.fetch_at_load && object.bytes >= kMinPlaceholderBytes && !was_fetched) {
        RETURN_IF_ERROR(MakePlaceholder(scratch / path, object.bytes));
        continue;
      }
      ASSIGN_OR_RETURN(file.sha256,
                       bucket_->Download(path, object, hashes[path], scratch / path, control_));
    }
    if (IsManifest(path)) AddHashes(is_current ? root() : scratch, path, hashes);
  }
  return cache_->Commit(group, objects, staged, scratch, control_);
}

absl::StatusOr<Mirror::Hold> BucketMirror::Verify(const ModelFolder& model,
                                                  const VersionSource& version,
                                                  const RunControl& control) {
  const std::string group =
      version.folder == root() ? ""
                               : GroupOf((version.folder.lexically_relative(root()) / "").native());
  Hold hold = cache_->Hold(group);
  CachedFiles files;
  for (const std::string& name : group.empty() ? cache_->GroupNames() : std::set{group}) {
    files.merge(cache_->Files(name));
  }
  std::erase_if(files, [&](const auto& file) {
    return file.first.ends_with('/') || !MayRead(model, version, root(), file.first);
  });
  Manifest hashes;
  const Path scratch = cache_->NewScratchPath();
  const absl::Cleanup remove_scratch = [&] { RemoveTree(scratch); };
  const auto verify = [&](const std::string& path, CachedFile& file) -> absl::Status {
    if (cache_->IsIntact(path, file, control)) return absl::OkStatus();
    RETURN_IF_ERROR(control.Check());
    if (!file.sha256.empty()) spdlog::warn("{}: the cache's {} is damaged", url(), Quoted(path));
    ASSIGN_OR_RETURN(file.sha256,
                     bucket_->Download(path, file.object, hashes[path], scratch, control));
    return cache_->Repair(path, file, scratch);
  };
  absl::Status status;
  for (const bool manifests : {true, false}) {
    for (auto& [path, file] : files) {
      if (status.ok() && IsManifest(path) == manifests) status = verify(path, file);
      if (manifests && IsManifest(path)) AddHashes(root(), path, hashes);
    }
  }
  // If the index cannot be written, the files are only fetched again after a restart.
  cache_->Save().IgnoreError();
  if (!status.ok()) return absl::UnavailableError(At(url(), status).message());
  return hold;
}

}  // namespace onnxd::s3
