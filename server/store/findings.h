// Findings about a model's other files, such as its config and labels, in the importer's format.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "engine/graph/finding.h"

namespace onnxd {

// Adds findings about one file to a list, and makes their texts printable.
class FileFindings {
 public:
  FileFindings(std::string_view file, std::vector<Finding>& list);

  void Error(std::string_view code, std::string_view message, std::string_view advice = {});
  void Warning(std::string_view code, std::string_view message, std::string_view advice = {});
  // An error with the status's message. For an I/O error the code is "store-unreadable" instead,
  // since that says nothing about the file's content.
  void Fail(std::string_view code, const absl::Status& status, std::string_view advice = {});

 private:
  std::string place_;
  std::vector<Finding>* list_;
};

bool HasErrors(std::span<const Finding> findings);

// The first few errors on one line, for a status or a log.
std::string ErrorSummary(std::span<const Finding> findings);

}  // namespace onnxd
