#include "server/servables/parameter.h"

#include <algorithm>
#include <limits>
#include <string>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

std::string Describe(bool value) { return value ? "true" : "false"; }
std::string Describe(std::string_view value) { return "the string " + Quoted(value); }
std::string Describe(auto number) { return absl::StrCat(number); }

}  // namespace

absl::Status WrongParameter(std::string_view key, std::string_view expected,
                            const Parameter& value) {
  return Invalid("parameter %s: expected %s, but got %s", Quoted(key), expected,
                 std::visit([](auto other) { return Describe(other); }, value));
}

absl::StatusOr<int64_t> AsCount(std::string_view key, const Parameter& value, int64_t least) {
  int64_t count = -1;
  if (const auto* number = std::get_if<int64_t>(&value)) count = *number;
  if (const auto* number = std::get_if<uint64_t>(&value)) {
    count = std::min<uint64_t>(*number, std::numeric_limits<int64_t>::max());
  }
  if (count >= least) return count;
  return WrongParameter(key, absl::StrCat("an integer of ", least, " or more"), value);
}

}  // namespace onnxd
