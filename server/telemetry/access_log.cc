#include "server/telemetry/access_log.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/common/json_writer.h"
#include "server/metrics/logging.h"

namespace onnxd {

void WriteAccessLog(const CallFacts& call) {
  const LogFormat format = CurrentLogFormat();
  std::string fields;
  const auto add = [&](std::string_view key, const absl::AlphaNum& value) {
    format == LogFormat::kJson ? absl::StrAppend(&fields, ",\"", key, "\":", value)
                               : absl::StrAppend(&fields, " ", key, "=", value);
  };
  // In either format a text is a JSON string, so that it cannot forge a field or a line.
  const auto add_text = [&](std::string_view key, std::string_view text) {
    if (!text.empty()) add(key, JsonWriter().String(text).text());
  };
  constexpr std::chrono::microseconds kUs{1};
  add_text("peer", call.peer);
  add_text("route", call.route);
  add_text("model", call.model);
  add_text("version", call.version);
  add_text("status", call.status);
  add("bytes_in", call.bytes_in);
  add("bytes_out", call.bytes_out);
  add("total_us", call.total / kUs);
  add("queue_us", call.queue / kUs);
  add("compute_us", call.compute / kUs);
  if (call.trace.trace_id != 0) add_text("trace_id", absl::StrFormat("%032x", call.trace.trace_id));
  add_text("request_id", call.request_id);
  add_text("error", call.error);
  LogAccess(format, fields);
}

}  // namespace onnxd
