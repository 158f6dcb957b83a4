// The list of models and versions, loaded or not, that the repository index and `onnxd models`
// show.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/finding.h"

namespace onnxd {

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
  // "unloaded", or why the last load failed. A version can be READY beside a failed reload.
  std::string reason;
  // Whether requests that name no version get this one, and whether a rollback says so.
  bool active = false;
  bool pinned = false;
  // Of model.onnx; empty unless the version was uploaded.
  std::string sha256;
  // Of all the version's files.
  int64_t bytes = 0;
  // When they were last written, in seconds since 1970.
  int64_t modified = 0;
  // From the last attempt to load it.
  std::vector<Finding> findings;
};

// Adds one model's entries. `stored` is empty if the disk does not have the model, and `served` is
// null if it is not known yet.
void AddToIndex(const std::string& name, const StoredModel& stored, const VersionSet* served,
                std::vector<IndexEntry>& index);

}  // namespace onnxd
