// Reads the kinds of value that transformers' and timm's configurations share.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/common/json_reader.h"

namespace onnxd {

// One number for each of red, green and blue.
using PerColor = std::array<double, 3>;

struct ColorStatistics {
  PerColor mean;
  PerColor deviation;
};

inline constexpr ColorStatistics kImageNetStatistics = {{0.485, 0.456, 0.406},
                                                        {0.229, 0.224, 0.225}};

// Each member is a number or three, and `fallback` has those that are absent.
absl::StatusOr<ColorStatistics> ReadStatistics(const JsonValue& config, std::string_view mean_key,
                                               std::string_view deviation_key,
                                               const ColorStatistics& fallback);

// A length in pixels. `key` is for the error message.
absl::StatusOr<int64_t> ReadEdge(const JsonValue& value, std::string_view key);

// The edge to resize to, so that a crop of `edge` is the fraction `crop_pct` of it.
absl::StatusOr<int64_t> EdgeBeforeCrop(int64_t edge, double crop_pct);

}  // namespace onnxd
