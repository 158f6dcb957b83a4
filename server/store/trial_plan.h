#pragma once

#include <cstdint>

namespace onnxd {

// A version that is tried beside the pinned one, until a promotion or a rollback.
struct TrialPlan {
  enum class Kind : uint8_t { kNone, kCanary, kShadow };

  Kind kind = Kind::kNone;
  // A canary's share of the requests that name no version, from 1 to 99.
  int percent = 0;
  // 0 until the version is published.
  int64_t version = 0;

  explicit operator bool() const { return kind != Kind::kNone; }
  bool operator==(const TrialPlan&) const = default;
};

}  // namespace onnxd
