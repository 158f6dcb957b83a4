#include "server/metrics/exposition.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <functional>
#include <limits>
#include <type_traits>

#include "engine/base/memory.h"
#include "engine/base/text.h"

namespace onnxd {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;
using Families = std::vector<prometheus::MetricFamily>;

// Adds a series to the last family.
ClientMetric& AddSeries(Families& families, Labels labels, double value = 0) {
  ClientMetric& series = families.back().metric.emplace_back();
  series.label = std::move(labels);
  series.counter.value = series.gauge.value = value;
  return series;
}

Labels LabelsOf(const ServerSnapshot::Model& model) {
  return {{"model", Printable(model.name)}, {"version", std::to_string(model.version)}};
}

void AddOutcomes(Families& families, Labels labels, const OutcomeCounts& counts) {
  labels.push_back({"outcome", ""});
  for (size_t i = 0; i < counts.size(); ++i) {
    labels.back().value = kOutcomeNames[i];
    AddSeries(families, labels, counts[i]);
  }
}

void AddHistogram(Families& families, Labels labels, const DurationHistogram& from) {
  ClientMetric::Histogram& to = AddSeries(families, std::move(labels)).histogram;
  to.sample_sum = std::chrono::duration<double>(from.sum).count();
  for (size_t i = 0; i < from.counts.size(); ++i) {
    to.sample_count += from.counts[i];
    const bool last = i + 1 == from.counts.size();
    to.bucket.push_back({to.sample_count, last ? std::numeric_limits<double>::infinity()
                                               : DurationHistogram::kBoundsSeconds[i]});
  }
}

void AddHistograms(Families& families, const ServerSnapshot& server, const char* name,
                   const char* help, DurationHistogram ModelTotals::* member) {
  families.push_back({name, help, MetricType::Histogram});
  for (const ServerSnapshot::Model& model : server.models) {
    AddHistogram(families, LabelsOf(model), model.totals.*member);
  }
}

void AddModelFamilies(Families& families, const ServerSnapshot& server) {
  families.push_back({"onnxd_requests_total", "Inference requests.", MetricType::Counter});
  AddOutcomes(families, {{"model", ""}, {"version", ""}}, server.counts.unrouted);
  for (const auto& model : server.models) {
    AddOutcomes(families, LabelsOf(model), model.totals.outcomes);
  }
  AddHistograms(families, server, "onnxd_request_duration_seconds",
                "Time from admission to answer.", &ModelTotals::request_time);
  AddHistograms(families, server, "onnxd_queue_duration_seconds", "Time waiting for a thread.",
                &ModelTotals::queue_time);
  AddHistograms(families, server, "onnxd_compute_duration_seconds", "Time in the engine.",
                &ModelTotals::compute_time);

  using T = const ModelTotals&;
  const auto add = [&](const char* name, const char* help, int64_t (*value)(T),
                       MetricType type = MetricType::Counter) {
    families.push_back({name, help, type});
    for (const auto& model : server.models) {
      AddSeries(families, LabelsOf(model), value(model.totals));
    }
  };
  add("onnxd_rows_total", "Samples answered.", [](T t) { return t.rows; });
  add("onnxd_runs_total", "Runs of the model; a batch is one.", [](T t) { return t.runs; });
  add(
      "onnxd_queued_requests", "Requests waiting.", [](T t) { return t.waiting; },
      MetricType::Gauge);

  // Triton's names, for its dashboards and autoscaling rules.
  static constexpr std::chrono::microseconds kUs{1};
  add("nv_inference_request_success", "Requests answered.", [](T t) { return t.successes; });
  add("nv_inference_request_failure", "Requests failed.", [](T t) { return t.failures; });
  add("nv_inference_count", "Samples answered.", [](T t) { return t.rows; });
  add("nv_inference_exec_count", "Runs of the model.", [](T t) { return t.runs; });
  add("nv_inference_request_duration_us", "Time from admission to answer.",
      [](T t) { return t.request_time.sum / kUs; });
  add("nv_inference_queue_duration_us", "Time waiting for a thread.",
      [](T t) { return t.queue_time.sum / kUs; });
  add("nv_inference_compute_input_duration_us", "Time merging inputs.",
      [](T t) { return t.compute.input / kUs; });
  add("nv_inference_compute_infer_duration_us", "Time running the model.",
      [](T t) { return t.compute.infer / kUs; });
  add("nv_inference_compute_output_duration_us", "Time splitting outputs.",
      [](T t) { return t.compute.output / kUs; });
  add(
      "nv_inference_pending_request_count", "Requests waiting.", [](T t) { return t.waiting; },
      MetricType::Gauge);
  if (!server.cache_bytes) return;
  add("nv_cache_num_hits_per_model", "Requests answered from the response cache.",
      [](T t) { return t.cache_hits.count; });
  add("nv_cache_hit_duration_per_model", "Microseconds of their lookups.",
      [](T t) { return t.cache_hits.time / kUs; });
  add("nv_cache_num_misses_per_model", "Requests answered after a lookup failed.",
      [](T t) { return t.cache_misses.count; });
  add("nv_cache_miss_duration_per_model", "Microseconds of their lookups and insertions.",
      [](T t) { return t.cache_misses.time / kUs; });
}

// Only the models that have read text have these series.
void AddTokenFamily(Families& families, const ServerSnapshot& server, const char* name,
                    const char* help, int64_t ModelTotals::* member) {
  families.push_back({name, help, MetricType::Counter});
  for (const ServerSnapshot::Model& model : server.models) {
    if (model.totals.tokens > 0) AddSeries(families, LabelsOf(model), model.totals.*member);
  }
}

// Only generators have these series.
void AddGenerationFamilies(Families& families, const ServerSnapshot& server) {
  using G = GenerationTotals;
  const auto add = [&]<typename T>(std::string_view name, const char* help, T G::* member) {
    constexpr bool kIsHistogram = std::is_same_v<T, DurationHistogram>;
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    families.push_back({std::string(name), help, kIsHistogram ? MetricType::Histogram : type});
    for (const ServerSnapshot::Model& model : server.models) {
      if (!model.totals.generation) continue;
      const T& value = *model.totals.generation.*member;
      if constexpr (kIsHistogram) {
        AddHistogram(families, LabelsOf(model), value);
      } else {
        AddSeries(families, LabelsOf(model), value);
      }
    }
  };
  add("onnxd_time_to_first_token_seconds", "Time from admission to the first token.",
      &G::first_token_time);
  add("onnxd_time_between_tokens_seconds", "Time from one token of a request to its next.",
      &G::time_between_tokens);
  add("onnxd_prompt_tokens_total", "Tokens of prompts.", &G::prompt_tokens);
  add("onnxd_cached_tokens_total", "Prompt tokens that came from a reused prefix.",
      &G::cached_tokens);
  add("onnxd_generated_tokens_total", "Tokens generated.", &G::generated_tokens);
  add("onnxd_preemptions_total", "Caches dropped for lack of memory, to be computed again.",
      &G::preemptions);
  add("onnxd_running_sequences", "Requests generating now.", &G::running_sequences);
  add("onnxd_cache_used_bytes", "Key-value caches of running requests.", &G::cache_bytes);
  add("onnxd_cache_idle_bytes", "Key-value caches kept for their prefixes.", &G::idle_cache_bytes);
}

// Only canaries and shadows have these series.
void AddTrialFamilies(Families& families, const ServerSnapshot& server) {
  using Add = std::function<void(const Labels& more, double value)>;
  using T = const TrialTotals&;
  const auto family = [&](std::string_view name, const char* help, void (*fill)(T, const Add&)) {
    const bool for_shadows = name.starts_with("onnxd_shadow");
    families.push_back(
        {std::string(name), help, for_shadows ? MetricType::Counter : MetricType::Gauge});
    for (const ServerSnapshot::Model& model : server.models) {
      if (!model.trial || (model.trial->percent == 0) != for_shadows) continue;
      fill(*model.trial, [&](const Labels& more, double value) {
        Labels labels = LabelsOf(model);
        labels.insert(labels.end(), more.begin(), more.end());
        AddSeries(families, std::move(labels), value);
      });
    }
    if (families.back().metric.empty()) families.pop_back();
  };
  family("onnxd_canary_percent", "A canary's share of the requests that name no version.",
         [](T t, const Add& add) { add({}, t.percent); });
  family(
      "onnxd_shadow_requests_total", "Requests that were compared, by who answered and how.",
      [](T t, const Add& add) {
        for (const auto& [name, side] : {std::pair("active", t.active), {"shadow", t.candidate}}) {
          add({{"side", name}, {"outcome", "ok"}}, side.successes);
          add({{"side", name}, {"outcome", "error"}}, side.failures);
        }
      });
  family("onnxd_shadow_seconds_total", "The latency of those that were answered, added up.",
         [](T t, const Add& add) {
           add({{"side", "active"}}, std::chrono::duration<double>(t.active.time).count());
           add({{"side", "shadow"}}, std::chrono::duration<double>(t.candidate.time).count());
         });
  family("onnxd_shadow_mismatches_total", "Requests in which this output differed.",
         [](T t, const Add& add) {
           for (const auto& [name, mismatch] : t.outputs) {
             add({{"output", Printable(name)}}, mismatch.count);
           }
         });
  family("onnxd_shadow_dropped_total", "Requests that were not compared.",
         [](T t, const Add& add) { add({}, t.dropped); });
}

void AddBucketFamilies(Families& families, const ServerSnapshot& server) {
  if (server.buckets.empty()) return;
  const auto add = [&](std::string_view name, const char* help, auto BucketCounts::* member) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    families.push_back({std::string(name), help, type});
    for (const BucketCounts& bucket : server.buckets) {
      AddSeries(families, {{"repository", Printable(bucket.url)}}, bucket.*member);
    }
  };
  add("onnxd_s3_reachable", "Whether the last poll could read the bucket.",
      &BucketCounts::reachable);
  add("onnxd_s3_downloaded_bytes_total", "Bytes of verified downloads.",
      &BucketCounts::downloaded_bytes);
  add("onnxd_s3_failed_downloads_total", "Files that could not be fetched, even with retries.",
      &BucketCounts::failed_downloads);
}

int64_t ResidentBytes() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

void AddServerFamilies(Families& families, const ServerSnapshot& server) {
  const auto add = [&](std::string_view name, const char* help, double value, Labels labels = {}) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    families.push_back({std::string(name), help, type});
    AddSeries(families, std::move(labels), value);
  };
  add("onnxd_build_info", "The release, as a label.", 1, {{"release", server.release}});
  add("onnxd_ready", "Whether the server is ready.", server.ready);
  add("onnxd_loaded_models", "Model versions that are loaded.",
      std::ranges::count(server.models, true, &ServerSnapshot::Model::resident));
  add("onnxd_model_load_failing", "Whether some model's last load failed.", server.load_failing);
  add("onnxd_threads", "How many runs may go on at once.", server.threads);
  add("onnxd_runs_in_progress", "Runs going on now.", server.runs_in_progress);
  add("onnxd_busy_seconds_total", "Time in runs, added over those that overlap.",
      server.busy_seconds);
  add("onnxd_memory_used_bytes", "Memory counted against the budget.", MemoryInUse());
  add("onnxd_memory_budget_bytes", "The memory budget.", MemoryBudget());
  add("onnxd_denied_calls_total", "Calls refused by access control.", server.counts.denied_calls);
  add("onnxd_uploaded_bytes_total", "Bytes of complete uploads.", server.counts.uploaded_bytes);
  add("onnxd_stateful_sequences", "Sequences that have started and not ended.",
      server.sequences.live);
  add("onnxd_expired_sequences_total", "Stateful sequences dropped after their idle limit.",
      server.sequences.expired);
  if (server.cache_bytes) {
    add("onnxd_response_cache_bytes", "Memory that cached replies take.", *server.cache_bytes);
  }
  if (server.spans) {
    add("onnxd_exported_spans_total", "Spans that the collector took.", server.spans->exported);
    add("onnxd_dropped_spans_total", "Spans that never reached it.", server.spans->dropped);
  }
  add("process_resident_memory_bytes", "Resident memory.", ResidentBytes());
  add("process_cpu_seconds_total", "User and system CPU time.",
      static_cast<double>(std::clock()) / CLOCKS_PER_SEC);

  families.push_back({"onnxd_uploads_total", "Complete uploads.", MetricType::Counter});
  for (size_t i = 0; i < kUploadOutcomeNames.size(); ++i) {
    AddSeries(families, {{"outcome", kUploadOutcomeNames[i]}}, server.counts.uploads[i]);
  }
}

}  // namespace

std::string PrometheusText(const ServerSnapshot& server) {
  Families families;
  AddServerFamilies(families, server);
  AddModelFamilies(families, server);
  AddTrialFamilies(families, server);
  AddBucketFamilies(families, server);
  AddTokenFamily(families, server, "onnxd_tokens_total", "Tokens of the texts answered.",
                 &ModelTotals::tokens);
  AddTokenFamily(families, server, "onnxd_truncated_inputs_total",
                 "Texts that were cut to the model's length.", &ModelTotals::truncated_inputs);
  AddGenerationFamilies(families, server);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace onnxd
