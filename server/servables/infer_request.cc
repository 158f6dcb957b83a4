#include "server/servables/infer_request.h"

#include "engine/base/status.h"

namespace onnxd {
namespace {

absl::StatusOr<SequenceId> AsSequenceId(std::string_view key, const Parameter& value) {
  if (std::visit([](auto id) { return id == decltype(id){}; }, value)) return SequenceId();
  if (const auto* text = std::get_if<std::string_view>(&value)) return std::string(*text);
  if (const auto* number = std::get_if<uint64_t>(&value)) return *number;
  // Clients send an id of 2^63 or more as a negative int64.
  if (const auto* number = std::get_if<int64_t>(&value)) return static_cast<uint64_t>(*number);
  return WrongParameter(key, "an integer or a string", value);
}

}  // namespace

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
  } else if (key == "sequence_id") {
    ASSIGN_OR_RETURN(sequence.id, AsSequenceId(key, value));
  } else if (key == "sequence_start" || key == "sequence_end") {
    const bool* flag = std::get_if<bool>(&value);
    // Outside a sequence these names mean nothing, and may hold anything.
    if (flag == nullptr && sequence.has_id()) return WrongParameter(key, "true or false", value);
    (key == "sequence_start" ? sequence.start : sequence.end) = flag != nullptr && *flag;
  }
  task.Set(key, value);
  return absl::OkStatus();
}

}  // namespace onnxd
