#include "server/lifecycle/version_set.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "engine/base/text.h"
#include "server/config/task_files.h"
#include "server/lifecycle/residency.h"
#include "server/lifecycle/version_policy.h"
#include "server/servables/transient_faults.h"
#include "server/store/export_folder.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

std::atomic<uint64_t> generation = 0;

VersionSet::State EmptyState(const StoredModel& stored) {
  VersionSet::State state;
  for (const auto& [version, source] : stored.source.versions) state.stored.insert(version);
  state.pin = stored.pin;
  state.trial_plan = stored.trial;
  return state;
}

bool MayHaveTask(const ModelFolder& model, int64_t version) {
  return std::ranges::any_of(TaskFolders(model, version), [](const Path& folder) {
    return HasTaskFiles(folder).value_or(true);
  });
}

}  // namespace

// Builds the next state from the previous one.
class VersionSet::Updater {
 public:
  Updater(VersionSet& model, const StoredModel& stored, UpdateOptions options)
      : model_(model),
        stored_(stored),
        options_(std::move(options)),
        residency_(model.loader_.residency()),
        before_(model.state()),
        next_(EmptyState(stored)) {}

  absl::StatusOr<State> Run() && {
    const int64_t leading = PolicyVersion(stored_.source, stored_.pin);
    const absl::StatusOr<VersionPolicy> policy = model_.loader_.ReadPolicy(Request(leading));
    // A model that serves nothing yet has nothing to lose, and an older version may be readable.
    if (!policy.ok() && !before_->loaded.empty()) return policy.status();
    SelectVersions(stored_.source, policy.value_or(VersionPolicy{}), stored_.pin,
                   [&](int64_t version) {
                     const bool served = version != stored_.trial.version && Take(version);
                     if (served && next_.active == 0) next_.active = version;
                     return served;
                   });
    if (!policy.ok()) next_.failures[0] = Unreadable(model_.name_, policy.status());
    // The policy may come from the very config that is broken, so do not unload any version because
    // of it.
    if (next_.failures.contains(leading)) {
      for (const auto& loaded : before_->loaded) {
        const bool lost =
            next_.failures.contains(loaded.first) && !IsResident(*loaded.second.version);
        if (loaded.first <= leading && next_.stored.contains(loaded.first) && !lost) {
          next_.loaded.insert(loaded);
        }
      }
      if (next_.active == 0 && !next_.loaded.empty()) next_.active = next_.loaded.rbegin()->first;
    }
    DropBrokenEnsembles();
    if (stored_.trial && next_.active != 0 && Take(stored_.trial.version)) KeepTrial();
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
            .control = {.cancelled = &model_.stopping_},
            // A later reload must not undo the unloading of a member.
            .brings_members =
                residency_ == nullptr &&
                (options_.retry || (before_->loaded.empty() && before_->failures.empty())),
            .tried_ensembles = options_.tried_ensembles};
  }

  // After a failed reload the old version usually goes on. But it cannot without its members.
  void DropBrokenEnsembles() {
    const size_t dropped = std::erase_if(next_.loaded, [&](const auto& loaded) {
      return next_.failures.contains(loaded.first) &&
             loaded.second.origin->files.DependencyChanged();
    });
    if (dropped == 0 || next_.loaded.contains(next_.active)) return;
    next_.active = next_.loaded.empty() ? 0 : next_.loaded.rbegin()->first;
  }

  bool IsCurrent(const Origin& origin, int64_t version) const {
    return origin.source == stored_.source.versions.at(version) &&
           origin.config_json == stored_.config_json && !origin.files.Changed() &&
           !origin.files.DependencyChanged();
  }

  std::shared_ptr<const Origin> OriginOf(LoadedVersion& loaded) const {
    if (loaded.version == 0) return nullptr;
    return std::make_shared<const Origin>(Origin{stored_.source.versions.at(loaded.version),
                                                 stored_.config_json, std::move(loaded.files)});
  }

  void KeepTrial() {
    next_.trial = before_->trial;
    if (next_.trial && next_.trial->plan() == stored_.trial &&
        next_.trial->active() == next_.active) {
      return;
    }
    next_.trial = std::make_shared<Trial>(stored_.trial, next_.active, model_.StatsOf(next_.active),
                                          model_.StatsOf(stored_.trial.version));
  }

  // Whether a request waits for this very version, or for another.
  bool IsAwaited(int64_t version) const {
    return options_.demand != nullptr && options_.demand->version == version;
  }
  bool AnotherIsAwaited(int64_t version) const {
    return options_.demand != nullptr && !IsAwaited(0) && !IsAwaited(version);
  }
  bool IsDemanded(int64_t version) const {
    return residency_ == nullptr || IsAwaited(0) || IsAwaited(version);
  }

  bool ShouldRetry(const State::Failure& failure, int64_t version) const {
    if (options_.retry) return true;
    if (!failure.retry.IsDue() || AnotherIsAwaited(version)) return false;
    return IsDemanded(version) || options_.requested || !HasMemoryShortage(failure.findings);
  }

  // Loads the version if need be, and says whether it can be served.
  bool Take(int64_t version) {
    // Set if the version was evicted, and its files have not changed since.
    const State::Loaded* evicted = nullptr;
    if (const auto loaded = before_->loaded.find(version); loaded != before_->loaded.end()) {
      const ModelVersion& model = *loaded->second.version;
      if (IsAwaited(version)) options_.demand->loaded = model.slot->Use(/*even_if_draining=*/true);
      const bool resident =
          IsAwaited(version) ? options_.demand->loaded != nullptr : IsResident(model);
      const bool current = IsCurrent(*loaded->second.origin, version);
      if (resident || (current && !IsDemanded(version))) {
        next_.loaded.insert(*loaded);
        // A request does not wait for a reload. The next poll sees to that.
        if (current || IsAwaited(version) || AnotherIsAwaited(version)) return true;
      } else if (current) {
        evicted = &loaded->second;
      }
    }
    const auto failure = before_->failures.find(version);
    const bool failed =
        failure != before_->failures.end() && IsCurrent(*failure->second.origin, version);
    if (options_.prepared && options_.prepared->version == version) {
      AddPrepared(*std::move(options_.prepared));
    } else if (failed && !ShouldRetry(failure->second, version)) {
      next_.failures.insert(*failure);
    } else if (IsDemanded(version) || failed || next_.loaded.contains(version)) {
      Load(version, evicted);
    } else {
      AddUnloaded(version);
    }
    return next_.loaded.contains(version);
  }

  void Load(int64_t version, const State::Loaded* evicted) {
    // Publish the stored versions when the first load starts, so that lookups do not report them as
    // unknown.
    if (model_.loading_.exchange(version) == 0) {
      State meanwhile = *before_;
      meanwhile.stored = next_.stored;
      model_.Set(std::move(meanwhile));
    }
    VersionRequest request = Request(version);
    if (IsAwaited(version)) request.held = options_.demand->held;
    const bool is_known = evicted != nullptr && IsDescribed(*evicted->version);
    if (is_known) {
      request.verify = false;
      request.weight_bytes = evicted->version->report.summary.parameter_bytes;
    }
    const LoadRetry::Clock::time_point start = LoadRetry::Clock::now();
    LoadedVersion loaded = model_.loader_.Load(request);
    // Files that changed while the load waited for room have not been verified.
    if (is_known && evicted->origin->files.Changed()) {
      loaded.servable = nullptr;
      return Load(version, /*evicted=*/nullptr);
    }
    if (loaded.servable != nullptr) {
      if (!is_known) LogWarnings(loaded);
      // The earlier origin also has the files that were read to verify the version.
      std::shared_ptr<const Origin> origin = is_known ? evicted->origin : OriginOf(loaded);
      if (residency_ != nullptr) MoveIntoSlot(loaded);
      Add(static_cast<ModelVersion&&>(loaded), std::move(origin));
    } else if (!request.held.empty() && HasMemoryShortage(loaded.report.findings)) {
      // That is no failure of the model, which other requests may still load.
      options_.demand->crowded_out = true;
      if (evicted != nullptr) {
        next_.loaded[version] = *evicted;
      } else {
        AddUnloaded(version);
      }
    } else {
      NoteFailure(std::move(loaded), LoadRetry::Clock::now() - start);
    }
  }

  // Turns `loaded` into the stand-in of what it was.
  void MoveIntoSlot(ModelVersion& loaded) {
    loaded.trial = model_.trial_switch_;
    auto version = std::make_shared<const ModelVersion>(loaded);
    if (IsAwaited(loaded.version)) options_.demand->loaded = version;
    loaded.servable = DescriptionOf(version->servable);
    loaded.slot = residency_->Keep(std::move(version));
  }

  void AddPrepared(LoadedVersion loaded) {
    LogWarnings(loaded);
    if (residency_ != nullptr) {
      loaded.slot = std::make_shared<VersionSlot>(*residency_, VersionSlot::Knowledge::kDescribed);
    }
    std::shared_ptr<const Origin> origin = OriginOf(loaded);
    Add(static_cast<ModelVersion&&>(loaded), std::move(origin));
  }

  void AddUnloaded(int64_t version) {
    using enum VersionSlot::Knowledge;
    LoadedVersion loaded;
    loaded.name = model_.name_;
    loaded.version = version;
    loaded.servable = DescriptionOf(nullptr);
    loaded.stats = model_.StatsOf(version);
    if (loaded.stats == nullptr) loaded.stats = std::make_shared<ModelStats>();
    loaded.slot = std::make_shared<VersionSlot>(
        *residency_, MayHaveTask(stored_.source, version) ? kMayHaveTask : kNothing);
    std::shared_ptr<const Origin> origin = OriginOf(loaded);
    Add(static_cast<ModelVersion&&>(loaded), std::move(origin));
  }

  void Add(ModelVersion loaded, std::shared_ptr<const Origin> origin) {
    const int64_t version = loaded.version;
    loaded.trial = model_.trial_switch_;
    model_.stats_[version] = loaded.stats;
    next_.loaded[version] = {std::make_shared<const ModelVersion>(std::move(loaded)),
                             std::move(origin)};
  }

  static void LogWarnings(const ModelVersion& loaded) {
    constexpr size_t kLoggedWarnings = 10;
    const std::vector<Finding>& warnings = loaded.report.findings;
    for (size_t i = 0; i < std::min(warnings.size(), kLoggedWarnings); ++i) {
      spdlog::warn("model {} version {}: {}", Quoted(loaded.name), loaded.version,
                   warnings[i].ToString());
    }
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
  Residency* const residency_;
  const std::shared_ptr<const State> before_;
  State next_;
};

VersionSet::VersionSet(std::string name, const VersionLoader& loader,
                       const std::atomic<bool>& stopping, std::shared_ptr<Shadows> shadows)
    : name_(std::move(name)),
      loader_(loader),
      stopping_(stopping),
      trial_switch_(std::make_shared<TrialSwitch>(std::move(shadows))) {}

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
  trial_switch_->Set(after->trial);
  loading_ = 0;
  for (const auto& [number, loaded] : after->loaded) {
    const auto old = before->loaded.find(number);
    const bool replaced = old != before->loaded.end() && old->second.version != loaded.version;
    // Loads on demand are too many to log.
    if (old == before->loaded.end() || (replaced && loaded.version->slot == nullptr)) {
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
