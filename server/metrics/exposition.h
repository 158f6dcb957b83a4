// The text of /metrics. It is made from the models that are loaded, so a time series disappears
// when its version is unloaded, and clients cannot create new series.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/metrics/model_stats.h"
#include "server/metrics/trial_totals.h"

namespace onnxd {

enum class UploadOutcome : uint8_t { kStored, kUnchanged, kRejected, kFailed };
inline constexpr std::array kUploadOutcomeNames = {"stored", "unchanged", "rejected", "failed"};

struct ServerCounts {
  // Inference requests that reached no loaded version.
  OutcomeCounts unrouted{};
  std::array<int64_t, kUploadOutcomeNames.size()> uploads{};
  int64_t uploaded_bytes = 0;
  int64_t denied_calls = 0;
};

struct SpanCounts {
  int64_t exported = 0;
  int64_t dropped = 0;
};

struct SequenceCounts {
  int64_t live = 0;
  int64_t expired = 0;
};

struct BucketCounts {
  std::string url;
  // Whether the last poll could read the bucket.
  bool reachable = false;
  int64_t downloaded_bytes = 0;
  int64_t failed_downloads = 0;
};

struct ServerSnapshot {
  struct Model {
    std::string name;
    int64_t version = 0;
    ModelTotals totals;
    // False for a version that has been evicted.
    bool resident = true;
    // Set if the version is a canary or a shadow.
    std::optional<TrialTotals> trial;
  };

  std::string release;
  bool ready = false;
  // Whether the last load of some model failed.
  bool load_failing = false;
  int threads = 0;
  int64_t runs_in_progress = 0;
  double busy_seconds = 0;
  ServerCounts counts;
  std::vector<Model> models;
  SequenceCounts sequences;
  std::vector<BucketCounts> buckets;
  // Each is set only if the feature is on.
  std::optional<int64_t> cache_bytes;
  std::optional<SpanCounts> spans;
};

std::string PrometheusText(const ServerSnapshot& server);

}  // namespace onnxd
