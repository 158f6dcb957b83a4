// --canary and --shadow, which upload and pull share.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "engine/base/status.h"
#include "server/cli/command.h"

namespace onnxd {

struct TrialFlags {
  void AddTo(std::vector<Flag>& flags) {
    flags.push_back({.names = "--canary",
                     .target = &canary_percent,
                     .help = "Give the new version only this share of the requests",
                     .value_name = "PERCENT",
                     .min = 1,
                     .max = 99});
    flags.push_back({.names = "--shadow",
                     .target = &shadow,
                     .help = "Only run it on copies of requests, and compare the answers"});
  }

  bool any() const { return canary_percent != 0 || shadow; }

  absl::Status Check() const {
    if (canary_percent == 0 || !shadow) return absl::OkStatus();
    return Invalid("give --canary or --shadow, but not both");
  }

  int canary_percent = 0;
  bool shadow = false;
};

}  // namespace onnxd
