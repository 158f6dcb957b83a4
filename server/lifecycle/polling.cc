// The registry's background work: the startup loads, polls, retries, and removing leftovers.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <future>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/import/operator_support.h"
#include "server/lifecycle/catalog.h"
#include "server/lifecycle/registry.h"
#include "server/servables/transient_faults.h"

namespace onnxd {
namespace {

using Clock = std::chrono::steady_clock;

// How often to look for failed loads that are due, whether or not the store is polled.
constexpr std::chrono::milliseconds kRetryInterval{1000};
constexpr std::chrono::minutes kLeftoverInterval{1};

// Returns false if a stop was requested.
bool Sleep(Clock::duration time, const std::stop_token& stop) {
  absl::Mutex mutex;
  absl::CondVar stopped;
  const std::stop_callback on_stop(stop, [&] {
    const absl::MutexLock lock(mutex);
    stopped.Signal();
  });
  const absl::MutexLock lock(mutex);
  if (!stop.stop_requested()) stopped.WaitWithTimeout(&mutex, absl::FromChrono(time));
  return !stop.stop_requested();
}

}  // namespace

bool Registry::Polls() const {
  const ControlMode mode = options_.control_mode;
  return (mode == ControlMode::kAuto || mode == ControlMode::kPoll ||
          mode == ControlMode::kOnDemand) &&
         options_.poll_interval.count() > 0;
}

absl::Status Registry::Start() {
  for (const Store& store : repositories_->stores()) {
    for (const Finding& finding : store.layout().IgnoredFiles()) {
      spdlog::warn("{}", finding.ToString());
    }
  }
  RemoveLeftovers();
  // This builds the tables of operators and schemas, which would double the first request's wait.
  if (residency_ != nullptr) SupportedOperators();
  std::set<std::string> asked(options_.startup_models.begin(), options_.startup_models.end());
  const bool all = asked.erase("*") > 0 ||
                   (options_.control_mode != ControlMode::kExplicit && residency_ == nullptr);
  std::vector<std::string> names = catalog_->Names();
  if (!all) {
    names.insert(names.end(), asked.begin(), asked.end());
    std::ranges::sort(names);
    names.erase(std::ranges::unique(names).begin(), names.end());
  }
  for (const std::string& name : names) {
    if (all || asked.contains(name) || options_.extra_models.contains(name)) {
      catalog_->Lock(name)->wanted = true;
    }
  }
  LoadAtStart(names);

  std::vector<std::string> failures;
  for (const std::string& name : names) {
    LockedEntry model = catalog_->Lock(name);
    const auto state = model->served.state();
    const bool demanded = residency_ != nullptr && (all || asked.contains(name));
    if (state->active != 0 && state->failures.empty() && !demanded) continue;
    // A load takes more memory than its model keeps, so models that did not fit when loaded
    // concurrently may fit when loaded one at a time.
    const auto lacked_memory = [](const auto& each) {
      return HasMemoryShortage(each.second.findings);
    };
    const bool retry =
        demanded || (load_threads_ > 1 && std::ranges::any_of(state->failures, lacked_memory));
    if (absl::IsNotFound(SyncOrNotFound(model, retry)) && asked.contains(name)) {
      spdlog::error("--load-model names {}, which is not in the repository", Quoted(name));
      failures.push_back(absl::StrCat("there is no model ", Quoted(name)));
    }
    if (const absl::Status status = LastLoadStatus(model); !status.ok()) {
      failures.emplace_back(status.message());
    }
  }
  background_ = std::jthread([this](const std::stop_token& stop) { RunInBackground(stop); });
  return failures.empty() ? absl::OkStatus() : Invalid("%s", absl::StrJoin(failures, "; "));
}

void Registry::LoadAtStart(const std::vector<std::string>& names) {
  std::atomic<size_t> next = 0;
  const auto load = [&] {
    for (size_t i = next++; i < names.size(); i = next++) Refresh(names[i]);
  };
  std::vector<std::future<void>> others;
  for (int i = 1; i < std::min<int64_t>(load_threads_, std::ssize(names)); ++i) {
    others.push_back(std::async(std::launch::async, load));
  }
  load();
  for (std::future<void>& other : others) other.get();
}

void Registry::Refresh(std::string_view name) {
  LockedEntry model = catalog_->Lock(name);
  catalog_->Update(model, {.requested = true}).IgnoreError();
}

void Registry::StopLoading() { stopping_ = true; }

void Registry::RunInBackground(const std::stop_token& stop) {
  Clock::time_point next_poll =
      Polls() ? Clock::now() + options_.poll_interval : Clock::time_point::max();
  Clock::time_point next_cleaning = Clock::now() + kLeftoverInterval;
  // A newer replica may have upgraded a store's format. Loaded models keep serving.
  const auto format_is_known = [](const Store& store) {
    const absl::Status status = store.CheckFormat();
    return status.ok() || absl::IsUnavailable(status);
  };
  while (Sleep(std::min<Clock::duration>(next_poll - Clock::now(), kRetryInterval), stop)) {
    const bool polling = Clock::now() >= next_poll;
    const std::vector<std::string> names = polling ? catalog_->Names() : catalog_->NamesToRetry();
    if (!names.empty() && std::ranges::all_of(repositories_->stores(), format_is_known)) {
      UpdateUnlessBusy(names);
    }
    if (polling) next_poll = Clock::now() + options_.poll_interval;
    if (Clock::now() < next_cleaning) continue;
    RemoveLeftovers();
    next_cleaning = Clock::now() + kLeftoverInterval;
  }
}

void Registry::UpdateUnlessBusy(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (stopping_) return;
    LockedEntry model = catalog_->Lock(name, /*wait=*/false);
    if (model.entry != nullptr) catalog_->Update(model).IgnoreError();
  }
}

void Registry::RemoveLeftovers() {
  for (const Store& store : repositories_->stores()) {
    if (store.CheckWritable().ok() && store.CheckFormat().ok()) {
      onnxd::RemoveLeftovers(store.layout().root());
    }
  }
}

}  // namespace onnxd
