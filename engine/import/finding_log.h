#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "engine/base/limits.h"
#include "engine/graph/finding.h"

namespace onnxd {

// A location in the file, for people and for programs. See Finding.
struct Place {
  std::string text;
  std::string path;

  // A part of this place: Part("attribute \"axes\"", "attribute", 2).
  Place Part(std::string_view part_text, std::string_view field, int index = -1) const;
};

// Collects findings in the order in which they are made. docs/findings.md explains each code.
class FindingLog {
 public:
  void Error(std::string_view code, const Place& place, std::string_view message,
             std::string_view advice = "");
  // `reading` says how the deviation is interpreted, which is also what a repaired file holds.
  void Warn(std::string_view code, const Place& place, std::string_view message,
            std::string_view reading);
  // Logs a status as an error. UNIMPLEMENTED and limit violations get their own codes instead of
  // `code`.
  void Fail(std::string_view code, const Place& place, const absl::Status& status);

  bool refused() const { return refused_; }
  std::vector<Finding> Take() { return std::move(findings_); }

 private:
  void Add(Finding finding);

  std::vector<Finding> findings_;
  // A function's body is read once for each call, but its findings are reported once.
  absl::flat_hash_set<std::string> seen_;
  bool refused_ = false;
};

// False, with an error in the log, for a rank beyond the limit. `subject` starts the message.
bool CheckRank(std::string_view subject, int64_t rank, const ModelLimits& limits,
               const Place& place, FindingLog& log);

}  // namespace onnxd
