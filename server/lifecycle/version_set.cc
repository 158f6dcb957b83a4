#include "server/lifecycle/version_set.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "engine/base/text.h"
#include "server/lifecycle/version_policy.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

std::atomic<uint64_t> generation = 0;

VersionSet::State EmptyState(const StoredModel& stored) {
  VersionSet::State state;
  for (const auto& [version, source] : stored.source.versions) state.stored.insert(version);
  state.pin = stored.pin;
  return state;
}

}  // namespace

// Builds the next state from the previous one.
class VersionSet::Updater {
 public:
  Updater(VersionSet& model, const StoredModel& stored, UpdateOptions options)
      : model_(model),
        stored_(stored),
        options_(std::move(options)),
        before_(model.state()),
        next_(EmptyState(stored)) {}

  absl::StatusOr<State> Run() && {
    const int64_t leading = PolicyVersion(stored_.source, stored_.pin);
    const absl::StatusOr<VersionPolicy> policy = model_.loader_.ReadPolicy(Request(leading));
    // A model that serves nothing yet has nothing to lose, and an older version may be readable.
    if (!policy.ok() && !before_->loaded.empty()) return policy.status();
    SelectVersions(stored_.source, policy.value_or(VersionPolicy{}), stored_.pin,
                   [&](int64_t version) {
                     const bool served = Take(version);
                     if (served && next_.active == 0) next_.active = version;
                     return served;
                   });
    if (!policy.ok()) next_.failures[0] = Unreadable(model_.name_, policy.status());
    // The policy may come from the very config that is broken, so do not unload any version because
    // of it.
    if (next_.failures.contains(leading)) {
      for (const auto& loaded : before_->loaded) {
        if (loaded.first <= leading && next_.stored.contains(loaded.first)) {
          next_.loaded.insert(loaded);
        }
      }
      if (next_.active == 0 && !next_.loaded.empty()) next_.active = next_.loaded.rbegin()->first;
    }
    // Loading version 0 gives the findings that say why the policy selects no version.
    if (next_.loaded.empty() && next_.failures.empty()) {
      NoteFailure(model_.loader_.Load(Request(0)), {});
    }
    return std::move(next_);
  }

  static State::Failure Unreadable(std::string_view name, const absl::Status& why) {
    State::Failure failure;
    FileFindings(name, failure.findings)
        .Error(absl::IsAlreadyExists(why) ? "store-duplicate-model" : "store-unreadable",
               why.message());
    failure.retry = LoadRetry().After(failure.findings, {});
    return failure;
  }

 private:
  VersionRequest Request(int64_t version) const {
    return {.model = stored_.source,
            .version = version,
            .config_json = stored_.config_json,
            // If all versions share a broken config, avoid reading every version's model.
            .report_everything = next_.failures.empty(),
            .stats = model_.StatsOf(version),
            .control = {.cancelled = &model_.stopping_}};
  }

  bool IsCurrent(const Origin& origin, int64_t version) const {
    return origin.source == stored_.source.versions.at(version) &&
           origin.config_json == stored_.config_json && !origin.files.Changed();
  }

  std::shared_ptr<const Origin> OriginOf(LoadedVersion& loaded) const {
    if (loaded.version == 0) return nullptr;
    return std::make_shared<const Origin>(Origin{stored_.source.versions.at(loaded.version),
                                                 stored_.config_json, std::move(loaded.files)});
  }

  // Loads the version if need be, and says whether it can be served.
  bool Take(int64_t version) {
    if (const auto loaded = before_->loaded.find(version); loaded != before_->loaded.end()) {
      next_.loaded.insert(*loaded);
      if (IsCurrent(*loaded->second.origin, version)) return true;
    }
    const auto failure = before_->failures.find(version);
    if (options_.prepared && options_.prepared->version == version) {
      Add(*std::move(options_.prepared));
    } else if (failure != before_->failures.end() && !options_.retry &&
               !failure->second.retry.IsDue() && IsCurrent(*failure->second.origin, version)) {
      next_.failures.insert(*failure);
    } else {
      Load(version);
    }
    return next_.loaded.contains(version);
  }

  void Load(int64_t version) {
    // Publish the stored versions when the first load starts, so that lookups do not report them as
    // unknown.
    if (model_.loading_.exchange(version) == 0) {
      State meanwhile = *before_;
      meanwhile.stored = next_.stored;
      model_.Set(std::move(meanwhile));
    }
    const LoadRetry::Clock::time_point start = LoadRetry::Clock::now();
    LoadedVersion loaded = model_.loader_.Load(Request(version));
    if (loaded.servable != nullptr) {
      Add(std::move(loaded));
    } else {
      NoteFailure(std::move(loaded), LoadRetry::Clock::now() - start);
    }
  }

  void Add(LoadedVersion loaded) {
    constexpr size_t kLoggedWarnings = 10;
    const std::vector<Finding>& warnings = loaded.report.findings;
    for (size_t i = 0; i < std::min(warnings.size(), kLoggedWarnings); ++i) {
      spdlog::warn("model {} version {}: {}", Quoted(loaded.name), loaded.version,
                   warnings[i].ToString());
    }
    model_.stats_[loaded.version] = loaded.stats;
    State::Loaded& entry = next_.loaded[loaded.version];
    entry.origin = OriginOf(loaded);
    entry.version = std::make_shared<const ModelVersion>(static_cast<ModelVersion&&>(loaded));
  }

  void NoteFailure(LoadedVersion loaded, LoadRetry::Clock::duration load_time) {
    const int64_t version = loaded.version;
    const auto earlier = before_->failures.find(version);
    const bool repeated = earlier != before_->failures.end();
    std::vector<Finding>& findings = loaded.report.findings;
    const LoadRetry retry =
        (repeated ? earlier->second.retry : LoadRetry()).After(findings, load_time);
    const bool logged_before = version == 0 ? repeated : retry.failures() > 1;
    spdlog::log(logged_before ? spdlog::level::debug : spdlog::level::err,
                "model {}{} did not load{}: {}", Quoted(model_.name_),
                version == 0 ? "" : absl::StrCat(" version ", version),
                retry.transient() ? ", and will be tried again" : "", ErrorSummary(findings));
    next_.failures[version] = {std::move(findings), OriginOf(loaded), retry};
  }

  VersionSet& model_;
  const StoredModel& stored_;
  UpdateOptions options_;
  const std::shared_ptr<const State> before_;
  State next_;
};

VersionSet::VersionSet(std::string name, const VersionLoader& loader,
                       const std::atomic<bool>& stopping)
    : name_(std::move(name)), loader_(loader), stopping_(stopping) {}

void VersionSet::Update(const StoredModel& stored, UpdateOptions options) {
  absl::StatusOr<State> next = Updater(*this, stored, std::move(options)).Run();
  next.ok() ? Publish(*std::move(next)) : NoteUnreadable(next.status());
}

void VersionSet::Clear(const StoredModel& stored) { Publish(EmptyState(stored)); }

void VersionSet::NoteUnreadable(const absl::Status& why) {
  State next = *state();
  if (!next.failures.contains(0)) spdlog::error("model {}: {}", Quoted(name_), why.message());
  next.failures[0] = Updater::Unreadable(name_, why);
  Set(std::move(next));
}

std::shared_ptr<ModelStats> VersionSet::StatsOf(int64_t version) {
  const auto found = stats_.find(version);
  return found != stats_.end() ? found->second : nullptr;
}

std::shared_ptr<const VersionSet::State> VersionSet::state() const {
  const absl::MutexLock lock(mutex_);
  return state_;
}

uint64_t VersionSet::Generation() { return generation.load(std::memory_order_acquire); }

void VersionSet::Set(State next) {
  std::shared_ptr<const State> other = std::make_shared<State>(std::move(next));
  const absl::MutexLock lock(mutex_);
  // The old state, which may hold the last reference to a model, is freed after the lock.
  state_.swap(other);
}

void VersionSet::Publish(State next) {
  std::erase_if(stats_, [&](const auto& stats) { return !next.stored.contains(stats.first); });
  const std::shared_ptr<const State> before = state();
  Set(std::move(next));
  const std::shared_ptr<const State> after = state();
  const auto same = [](const auto& a, const auto& b) {
    return a.second.version == b.second.version;
  };
  if (before->active != after->active || !std::ranges::equal(before->loaded, after->loaded, same)) {
    ++generation;
  }
  loading_ = 0;
  for (const auto& [number, loaded] : after->loaded) {
    const auto old = before->loaded.find(number);
    if (old == before->loaded.end() || old->second.version != loaded.version) {
      spdlog::info("model {} version {} is ready", Quoted(name_), number);
    }
  }
  for (const auto& [number, loaded] : before->loaded) {
    if (!after->loaded.contains(number)) {
      spdlog::info("model {} version {} is unloaded", Quoted(name_), number);
    }
  }
}

}  // namespace onnxd
