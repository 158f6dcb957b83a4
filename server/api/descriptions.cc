#include "server/api/descriptions.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "inference.pb.h"
#include "server/api/version.h"
#include "server/api/wire_tensor.h"
#include "server/config/config_file.h"
#include "server/config/pipeline_config.h"

namespace onnxd {
namespace {

// Triton's names for ONNX, because client tools choose their behaviour by them.
constexpr std::string_view kPlatform = "onnxruntime_onnx";
constexpr std::string_view kBackend = "onnxruntime";

void DescribeTensor(const ServingConfig& config, const TensorConfig& tensor,
                    inference::ModelMetadataResponse::TensorMetadata& out) {
  out.set_name(WireName(tensor.name));
  out.set_datatype(DatatypeName(tensor.dtype));
  if (config.max_batch_size > 0) out.add_shape(kUnknown);
  out.mutable_shape()->Add(tensor.dims.begin(), tensor.dims.end());
}

// For a ModelInput or a ModelOutput.
void DescribeCommonFields(const TensorConfig& tensor, auto& out) {
  out.set_name(WireName(tensor.name));
  out.set_data_type(static_cast<inference::DataType>(ConfigTypeNumber(tensor.dtype)));
  out.mutable_dims()->Add(tensor.dims.begin(), tensor.dims.end());
  if (tensor.reshape) {
    out.mutable_reshape()->mutable_shape()->Add(tensor.reshape->begin(), tensor.reshape->end());
  }
}

void DescribePolicy(const VersionPolicy& policy, inference::ModelVersionPolicy& out) {
  switch (policy.kind) {
    case VersionPolicy::Kind::kLatest:
      out.mutable_latest()->set_num_versions(policy.latest_count);
      break;
    case VersionPolicy::Kind::kAll:
      out.mutable_all();
      break;
    case VersionPolicy::Kind::kSpecific:
      out.mutable_specific()->mutable_versions()->Add(policy.versions.begin(),
                                                      policy.versions.end());
      break;
  }
}

void DescribeBatching(const DynamicBatching& batching, inference::ModelDynamicBatching& out) {
  for (const int size : batching.preferred_batch_sizes) out.add_preferred_batch_size(size);
  out.set_max_queue_delay_microseconds(batching.max_queue_delay_microseconds);
  out.set_priority_levels(batching.priority_levels);
  out.set_default_priority_level(batching.default_priority_level);
  if (batching.default_timeout_microseconds == 0 && batching.max_queue_size == 0) return;
  inference::ModelQueuePolicy& policy = *out.mutable_default_queue_policy();
  policy.set_default_timeout_microseconds(batching.default_timeout_microseconds);
  policy.set_allow_timeout_override(true);
  policy.set_max_queue_size(batching.max_queue_size);
}

void Set(inference::StatisticDuration* out, int64_t count, std::chrono::nanoseconds time) {
  out->set_count(count);
  out->set_ns(time.count());
}

// For InferStatistics or InferBatchStatistics.
void SetCompute(auto& out, int64_t count, const ComputeTimes& times) {
  Set(out.mutable_compute_input(), count, times.input);
  Set(out.mutable_compute_infer(), count, times.infer);
  Set(out.mutable_compute_output(), count, times.output);
}

}  // namespace

void DescribeServer(inference::ServerMetadataResponse& out) {
  out.set_version(ServerVersion());
  for (const char* extension :
       {"classification", "sequence", "model_repository", "model_repository(unload_dependents)",
        "schedule_policy", "model_configuration", "binary_tensor_data", "parameters", "trace",
        "logging", "statistics"}) {
    out.add_extensions(extension);
  }
}

void DescribeTensors(const ModelVersion& version, inference::ModelMetadataResponse& out) {
  const ServingConfig& config = version.config();
  out.set_name(version.name);
  out.set_platform(config.ensemble ? "ensemble" : kPlatform);
  for (const TensorConfig& input : config.inputs) DescribeTensor(config, input, *out.add_inputs());
  for (const TensorConfig& output : config.outputs) {
    DescribeTensor(config, output, *out.add_outputs());
  }
}

void DescribeConfig(const ModelVersion& version, inference::ModelConfig& out) {
  const ServingConfig& config = version.config();
  out.set_name(version.name);
  out.set_platform(config.ensemble ? "ensemble" : kPlatform);
  out.set_backend(kBackend);
  out.set_max_batch_size(config.max_batch_size);
  out.set_default_model_filename(
      config.default_model_filename.empty() ? "model.onnx" : config.default_model_filename);
  for (const TensorConfig& input : config.inputs) {
    inference::ModelInput& described = *out.add_input();
    DescribeCommonFields(input, described);
    described.set_optional(input.optional);
    described.set_format(static_cast<inference::ModelInput::Format>(input.format));
  }
  for (const TensorConfig& output : config.outputs) {
    inference::ModelOutput& described = *out.add_output();
    DescribeCommonFields(output, described);
    described.set_label_filename(output.label_filename);
  }
  if (config.response_cache) out.mutable_response_cache()->set_enable(true);
  DescribePolicy(config.version_policy, *out.mutable_version_policy());
  if (config.dynamic_batching) {
    DescribeBatching(*config.dynamic_batching, *out.mutable_dynamic_batching());
  }
  inference::ModelInstanceGroup& group = *out.add_instance_group();
  group.set_name(version.name);
  group.set_kind(inference::ModelInstanceGroup::KIND_CPU);
  group.set_count(1);
  for (const auto& [key, value] : config.parameters) {
    (*out.mutable_parameters())[WireName(key)].set_string_value(WireName(value));
  }
  DescribePipeline(config, out);
}

void DescribeStatistics(const ModelVersion& version, inference::ModelStatistics& out) {
  const ModelTotals totals = version.stats->Totals();
  out.set_name(version.name);
  out.set_version(absl::StrCat(version.version));
  out.set_last_inference(totals.last_request.time_since_epoch() / std::chrono::milliseconds(1));
  out.set_inference_count(totals.rows);
  out.set_execution_count(totals.runs);
  inference::InferStatistics& requests = *out.mutable_inference_stats();
  Set(requests.mutable_success(), totals.successes, totals.request_time.sum);
  Set(requests.mutable_fail(), totals.failures, totals.failure_time);
  Set(requests.mutable_queue(), totals.successes, totals.queue_time.sum);
  SetCompute(requests, std::max<int64_t>(totals.successes - totals.cache_hits.count, 0),
             totals.compute);
  Set(requests.mutable_cache_hit(), totals.cache_hits.count, totals.cache_hits.time);
  Set(requests.mutable_cache_miss(), totals.cache_misses.count, totals.cache_misses.time);
  for (const auto& [rows, runs] : totals.runs_by_rows) {
    inference::InferBatchStatistics& batch = *out.add_batch_stats();
    batch.set_batch_size(rows);
    SetCompute(batch, runs.count, runs.times);
  }
  inference::MemoryUsage& memory = *out.add_memory_usage();
  memory.set_type("CPU");
  memory.set_byte_size(version.servable->resident_bytes());
}

}  // namespace onnxd
