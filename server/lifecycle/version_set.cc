#include "server/lifecycle/version_set.h"

#include <malloc.h>
#include <spdlog/spdlog.h>

#include <chrono>

#include "engine/base/text.h"
#include "server/lifecycle/version_policy.h"
#include "server/store/findings.h"

namespace onnxd {
namespace {

// A fault that all versions share, as in their config, should not have each of them read.
constexpr size_t kMaxFallbacks = 3;

VersionSet::State EmptyState(const StoredModel& stored) {
  VersionSet::State state;
  for (const auto& [version, source] : stored.source.versions) state.stored.insert(version);
  state.pin = stored.pin;
  return state;
}

// Whoever drops the last reference also gives the freed heap back to the system.
ModelVersionPtr Share(ModelVersion version) {
  return {new ModelVersion(std::move(version)), [](const ModelVersion* unused) {
            delete unused;
            malloc_trim(0);
          }};
}

}  // namespace

// Builds the next state from the previous one.
class VersionSet::Updater {
 public:
  Updater(VersionSet& model, const StoredModel& stored, Extras extras)
      : model_(model),
        stored_(stored),
        extras_(std::move(extras)),
        before_(model.state()),
        next_(EmptyState(stored)) {}

  State Run() && {
    const int64_t leading = LeadingVersion(stored_.source, stored_.pin);
    const VersionPolicy policy = PeekConfig(Request(leading)).version_policy;
    const bool falls_back = policy.kind == VersionPolicy::Kind::kLatest;
    SelectVersions(stored_.source, policy, stored_.pin, [&](int64_t version) {
      const bool served = Take(version, falls_back && next_.failures.size() >= kMaxFallbacks);
      if (served && next_.active == 0) next_.active = version;
      return served;
    });
    // The policy may come from the very config that is broken, so it unloads nothing.
    if (next_.failures.contains(leading)) {
      for (const auto& loaded : before_->loaded) {
        if (loaded.first <= leading && next_.stored.contains(loaded.first))
          next_.loaded.insert(loaded);
      }
      if (next_.active == 0 && !next_.loaded.empty()) next_.active = next_.loaded.rbegin()->first;
    }
    if (next_.loaded.empty() && next_.failures.empty()) {
      NoteFailure(0, model_.loader_.Load(Request(0)).report.findings, {});
    }
    return std::move(next_);
  }

 private:
  VersionRequest Request(int64_t version) const {
    return {.model = stored_.source, .version = version, .config_json = stored_.config_json};
  }

  bool Take(int64_t version, bool only_if_loaded) {
    const auto loaded = before_->loaded.find(version);
    if (loaded != before_->loaded.end()) next_.loaded.insert(*loaded);
    if (only_if_loaded) return next_.loaded.contains(version);

    Stamp stamp = StampOf(stored_.source, version);
    if (stored_.config_json) stamp.hash ^= std::hash<std::string>()(*stored_.config_json) | 1;
    if (loaded != before_->loaded.end() && loaded->second.stamp == stamp) return true;
    const auto failure = before_->failures.find(version);
    if (extras_.prepared && extras_.prepared->version == version) {
      Add(*std::move(extras_.prepared), stamp);
    } else if (!extras_.retry && failure != before_->failures.end() &&
               failure->second.stamp == stamp) {
      next_.failures.insert(*failure);
    } else {
      Load(version, stamp);
    }
    return next_.loaded.contains(version);
  }

  void Load(int64_t version, const Stamp& stamp) {
    State loading = *before_;
    loading.stored = next_.stored;
    loading.loading = version;
    model_.Set(std::move(loading));
    ModelVersion loaded = model_.loader_.Load(Request(version));
    if (loaded.model != nullptr) {
      Add(std::move(loaded), stamp);
    } else {
      NoteFailure(version, std::move(loaded.report.findings), stamp);
    }
  }

  void Add(ModelVersion loaded, const Stamp& stamp) {
    constexpr size_t kLoggedWarnings = 10;
    const std::vector<Finding>& warnings = loaded.report.findings;
    for (size_t i = 0; i < std::min(warnings.size(), kLoggedWarnings); ++i) {
      spdlog::warn("model {} version {}: {}", Quoted(loaded.name), loaded.version,
                   warnings[i].ToString());
    }
    if (model_.hooks_.attach) loaded.attachment = model_.hooks_.attach(loaded);
    const int64_t version = loaded.version;
    next_.loaded[version] = {Share(std::move(loaded)), stamp};
  }

  void NoteFailure(int64_t version, std::vector<Finding> findings, const Stamp& stamp) {
    if (version != 0 || !before_->failures.contains(0)) {
      spdlog::error("model {}{} did not load: {}", Quoted(model_.name_),
                    version == 0 ? "" : absl::StrCat(" version ", version), ErrorSummary(findings));
    }
    next_.failures[version] = {std::move(findings), stamp};
  }

  VersionSet& model_;
  const StoredModel& stored_;
  Extras extras_;
  const std::shared_ptr<const State> before_;
  State next_;
};

VersionSet::VersionSet(std::string name, const VersionLoader& loader, const RegistryHooks& hooks)
    : name_(std::move(name)), loader_(loader), hooks_(hooks) {}

void VersionSet::Update(const StoredModel& stored, Extras extras) {
  Publish(Updater(*this, stored, std::move(extras)).Run());
}

void VersionSet::Clear(const StoredModel& stored) { Publish(EmptyState(stored)); }

void VersionSet::NoteUnreadable(const absl::Status& why) {
  State next = *state();
  if (!next.failures.contains(0)) spdlog::error("model {}: {}", Quoted(name_), why.message());
  std::vector<Finding>& findings = next.failures[0].findings;
  findings.clear();
  FileFindings(name_, findings).Error("store-unreadable", why.message());
  Set(std::move(next));
}

std::shared_ptr<const VersionSet::State> VersionSet::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

void VersionSet::Set(State next) {
  std::shared_ptr<const State> other = std::make_shared<State>(std::move(next));
  const std::lock_guard lock(mutex_);
  // The old state, which may hold the last reference to a model, is freed after the lock.
  state_.swap(other);
}

void VersionSet::Publish(State next) {
  const std::shared_ptr<const State> before = state();
  Set(std::move(next));
  const std::shared_ptr<const State> after = state();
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
