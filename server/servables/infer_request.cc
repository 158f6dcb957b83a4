#include "server/servables/infer_request.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

std::string Describe(bool value) { return value ? "true" : "false"; }
std::string Describe(std::string_view value) { return "the string " + Quoted(value); }
std::string Describe(auto number) { return absl::StrCat(number); }

// Clients differ in whether they send a count signed or unsigned.
absl::StatusOr<int64_t> AsCount(std::string_view key, const Parameter& value) {
  if (const auto* count = std::get_if<uint64_t>(&value)) {
    return std::min<uint64_t>(*count, std::numeric_limits<int64_t>::max());
  }
  if (const auto* count = std::get_if<int64_t>(&value); count != nullptr && *count >= 0) {
    return *count;
  }
  return Invalid("parameter %s: expected an integer of 0 or more, but got %s", Quoted(key),
                 std::visit([](auto other) { return Describe(other); }, value));
}

}  // namespace

absl::Status CheckInputParameter(std::string_view key, const Parameter& /*value*/) {
  if (key != "shared_memory_region") return absl::OkStatus();
  return Unsupported("shared memory (%s) is not supported: send tensors in the message", key);
}

absl::Status RequestedOutput::SetParameter(std::string_view key, const Parameter& value) {
  if (key == "classification") {
    ASSIGN_OR_RETURN(classification, AsCount(key, value));
  }
  return CheckInputParameter(key, value);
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
  return CheckInputParameter(key, value);
}

}  // namespace onnxd
