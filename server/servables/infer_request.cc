#include "server/servables/infer_request.h"

#include "engine/base/status.h"

namespace onnxd {

absl::Status RequestedOutput::SetParameter(std::string_view key, const Parameter& value) {
  if (key == "classification") {
    ASSIGN_OR_RETURN(classification, AsCount(key, value));
  }
  return absl::OkStatus();
}

absl::Status InferRequest::SetParameter(std::string_view key, const Parameter& value) {
  if (key == "priority") {
    ASSIGN_OR_RETURN(priority, AsCount(key, value));
  } else if (key == "timeout") {
    ASSIGN_OR_RETURN(const int64_t microseconds, AsCount(key, value));
    timeout = std::chrono::microseconds(microseconds);
  } else if (key == "sequence_id" &&
             std::visit([](auto id) { return id != decltype(id){}; }, value)) {
    return Unsupported("sequence_id is not supported: no state is kept between requests");
  }
  task.Set(key, value);
  return absl::OkStatus();
}

}  // namespace onnxd
