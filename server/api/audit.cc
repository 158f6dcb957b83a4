#include "server/api/audit.h"

#include <spdlog/spdlog.h>

#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "server/common/json_writer.h"

namespace onnxd {
namespace {

// Quoted, with the quotes inside escaped, so that users' text cannot forge another field.
std::string Escaped(std::string_view text) {
  const std::string quoted = Quoted(text);
  return JsonWriter().String(quoted.substr(1, quoted.size() - 2)).Take();
}

}  // namespace

void WriteAuditLog(const Caller& caller, const AuditRecord& record, const absl::Status& status) {
  std::string line = absl::StrCat("audit: peer=", caller.peer, " action=", record.action);
  if (!record.model.empty()) absl::StrAppend(&line, " model=", Escaped(record.model));
  if (status.ok()) {
    absl::StrAppend(&line, " result=ok", record.details.empty() ? "" : " ", record.details);
  } else {
    absl::StrAppend(&line, " result=failed error=", Escaped(status.message()));
  }
  spdlog::info(line);
}

}  // namespace onnxd
