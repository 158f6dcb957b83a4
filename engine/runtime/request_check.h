// Validates a request against a model's inputs and outputs.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/graph/report.h"

namespace onnxd {

// Finds specs by name. The specs must outlive it.
class SpecIndex {
 public:
  // `role` is "input" or "output".
  SpecIndex(const std::vector<ValueSpec>& specs, std::string_view role);

  // Returns the spec's index. For an unknown name, returns INVALID_ARGUMENT and lists the valid
  // names.
  absl::StatusOr<int> Find(std::string_view name) const;

 private:
  const std::vector<ValueSpec>& specs_;
  std::string_view role_;
  absl::flat_hash_map<std::string_view, int> indices_;
};

// Refuses a value of the wrong kind, type, rank or size.
absl::Status CheckInput(const ValueSpec& spec, const Value& value, int64_t max_rank);

}  // namespace onnxd
