// How a canary or a shadow has done beside the active version, on this replica.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>

namespace onnxd {

struct TrialTotals {
  struct Side {
    int64_t version = 0;
    int64_t successes = 0;
    int64_t failures = 0;
    // The latency of the successes, added up.
    std::chrono::nanoseconds time{0};
  };
  struct Mismatch {
    int64_t count = 0;
    std::string example;
  };

  // 0 for a shadow.
  int percent = 0;
  // For a shadow, both count only the requests that were compared.
  Side active;
  Side candidate;

  // The rest is for a shadow.
  int64_t dropped = 0;
  // Requests that both versions answered, with some output that differs.
  int64_t mismatches = 0;
  std::map<std::string, Mismatch> outputs;
  // The latest error on a request that the active version answered.
  std::string last_error;
};

}  // namespace onnxd
