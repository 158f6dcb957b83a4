// The audit log: one line, at the level info, for each admin call. docs/security.md has the format.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/api/access.h"

namespace onnxd {

struct AuditRecord {
  // The verb, such as "delete".
  std::string action;
  // Empty if the call names no model.
  std::string model;
  // What a successful call did, as key=value pairs. It must hold no text from a user.
  std::string details;
};

void WriteAuditLog(const Caller& caller, const AuditRecord& record, const absl::Status& status);

}  // namespace onnxd
