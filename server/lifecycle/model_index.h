// The list of models and versions, loaded or not, that the repository index and `onnxd models`
// show.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/finding.h"

namespace onnxd {

class Trial;
class VersionSet;
struct StoredModel;

enum class ModelState : uint8_t { kReady, kLoading, kUnavailable };

// "READY", "LOADING", "UNAVAILABLE".
std::string_view ModelStateName(ModelState state);

struct IndexEntry {
  std::string name;
  // 0 for a model that has no version.
  int64_t version = 0;
  ModelState state = ModelState::kUnavailable;
  // "unloaded", "on demand", or why the last load failed. A version stays READY if a reload fails,
  // and this then holds that error.
  std::string reason;
  // `active`: it serves the requests that name no version. `pinned`: a rollback has pinned it.
  bool active = false;
  bool pinned = false;
  // The hash of model.onnx; empty unless the version was uploaded.
  std::string sha256;
  // The total size of the version's files.
  int64_t bytes = 0;
  // The latest modification time of those files, in Unix seconds.
  int64_t modified = 0;
  // From the last attempt to load it.
  std::vector<Finding> findings;
  // Set if this version is a canary or a shadow.
  std::shared_ptr<const Trial> trial;
};

// Adds one model's entries. `stored` is empty if the disk does not have the model, and `served` is
// null if the catalog has no entry for it yet.
void AddToIndex(const std::string& name, const StoredModel& stored, const VersionSet* served,
                std::vector<IndexEntry>& index);

}  // namespace onnxd
