// Reads and changes a model store and its records. docs/store.md describes the format.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/layout.h"
#include "server/store/manifest.h"
#include "server/store/staging.h"
#include "server/store/trial_plan.h"

namespace onnxd {

// What the store remembers about a name, even after its model is deleted.
struct ModelRecord {
  // The highest version number used so far. Numbers up to it are never reused.
  int64_t highest = 0;
  // The pinned version, or 0 if there is no pin.
  int64_t pin = 0;
  TrialPlan trial;

  bool operator==(const ModelRecord&) const = default;
};

// A snapshot of a model's state on disk.
struct StoredModel {
  ModelFolder source;
  int64_t pin = 0;
  // Takes the place of config.pbtxt.
  std::optional<std::string> config_json;
  // If set, the model has its version, and a pin on another.
  TrialPlan trial;
};

// Every change is durable when it returns, and atomic across a crash. Changes are
// serialized among all the threads and processes that share the folder.
class Store {
 public:
  explicit Store(StoreLayout layout) : layout_(std::move(layout)) {}

  const StoreLayout& layout() const { return layout_; }

  // Refuses a store that a newer release wrote.
  absl::Status CheckFormat() const;
  // Returns FAILED_PRECONDITION, with the reason, if the store is read-only, and UNAVAILABLE if it
  // cannot be accessed.
  absl::Status CheckWritable() const;

  // NOT_FOUND if there is no such model.
  absl::StatusOr<StoredModel> Read(std::string_view name) const;

  struct Published {
    int64_t version;
    bool unchanged;
  };
  // Makes the staged files the next version and clears the pin, unless the active version has the
  // same content. With a `trial`, it pins `baseline` instead, which is the active version. Fails
  // as CheckMayPublish does.
  absl::StatusOr<Published> Publish(std::string_view name, const StagingFolder& staged,
                                    const Manifest& manifest, TrialPlan trial = {},
                                    int64_t baseline = 0) const;

  // Deletes a version, or the whole model if `version` is 0. Returns the versions removed.
  absl::StatusOr<std::vector<int64_t>> Delete(std::string_view name, int64_t version) const;

  // Version 0 clears the pin. Any trial ends.
  absl::Status SetPin(std::string_view name, int64_t version) const;
  // Like SetPin, but FAILED_PRECONDITION unless `trial` is still in progress.
  absl::Status EndTrial(std::string_view name, const TrialPlan& trial, int64_t pin) const;

 private:
  // The store's lock, and the model's state as read under that lock.
  struct LockedModel {
    File lock;
    ModelFolder model;
    ModelRecord record;

    // The highest version number used so far, counting versions that were copied into place rather
    // than uploaded.
    int64_t HighestNumber() const;
  };

  static absl::Status CheckNotALink(const Path& model_folder);

  absl::StatusOr<ModelRecord> ReadRecord(std::string_view name) const;
  absl::StatusOr<LockedModel> Lock(std::string_view name) const;
  absl::Status WriteRecord(LockedModel& locked, const ModelRecord& record) const;
  Path Records() const;

  StoreLayout layout_;
};

// The record's trial, unless its version or the pinned one is missing.
TrialPlan TrialInForce(const ModelRecord& record, const ModelFolder& model);

// FAILED_PRECONDITION if the trial `current` is in progress, or if an upload that begins the trial
// `next` has no `active` version to compare with.
absl::Status CheckMayPublish(std::string_view name, const TrialPlan& current, const TrialPlan& next,
                             int64_t active);

// Returns NOT_FOUND, listing the existing versions, unless the model has this version.
absl::Status CheckHasVersion(const ModelFolder& model, int64_t version);

}  // namespace onnxd
