// The value of a request's parameter.
#pragma once

#include <cstdint>
#include <string_view>
#include <variant>

#include "absl/status/statusor.h"

namespace onnxd {

using Parameter = std::variant<bool, int64_t, uint64_t, double, std::string_view>;

// "parameter <key>: expected <expected>, but got <value>".
absl::Status WrongParameter(std::string_view key, std::string_view expected,
                            const Parameter& value);

// An integer of `least` or more. Clients differ in whether they send one signed or unsigned.
absl::StatusOr<int64_t> AsCount(std::string_view key, const Parameter& value, int64_t least = 0);

}  // namespace onnxd
