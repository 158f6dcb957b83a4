#include "server/config/triton_defaults.h"

#include <algorithm>
#include <span>

#include "absl/container/flat_hash_map.h"

namespace onnxd {
namespace {

constexpr int kTritonsMaxBatchSize = 4;

bool LeaveRoomForBatchAxis(std::span<const ValueSpec> specs, std::span<const TensorConfig> listed) {
  absl::flat_hash_map<std::string_view, const TensorConfig*> by_name;
  for (const TensorConfig& tensor : listed) by_name[tensor.name] = &tensor;
  return std::ranges::all_of(specs, [&](const ValueSpec& spec) {
    if (spec.has_default) return true;
    if (spec.shape.empty() || IsKnown(spec.shape[0])) return false;
    const auto found = by_name.find(spec.name);
    if (found == by_name.end() || found->second->any_rank) return true;
    // Dims that spell out the first axis were written for a model that is not batched.
    const Shape dims = found->second->reshape.value_or(found->second->dims);
    return dims.size() < spec.shape.size() || (spec.shape.size() == 1 && dims == Shape{1});
  });
}

}  // namespace

bool TritonWouldBatch(const ModelSummary& graph, const ServingConfig& config) {
  return config.max_batch_size == 0 && (config.inputs.empty() || config.outputs.empty()) &&
         LeaveRoomForBatchAxis(graph.inputs, config.inputs) &&
         LeaveRoomForBatchAxis(graph.outputs, config.outputs);
}

void ApplyTritonDefaults(const ModelSummary& graph, const ConfigDefaults& defaults,
                         ServingConfig& config) {
  const int64_t size =
      defaults.default_max_batch_size < 0 ? kTritonsMaxBatchSize : defaults.default_max_batch_size;
  if (size == 0 || !TritonWouldBatch(graph, config)) return;
  config.from_file = true;
  config.max_batch_size = static_cast<int>(std::min<int64_t>(size, INT32_MAX));
  if (size > 1 && !config.dynamic_batching) config.dynamic_batching.emplace();
}

}  // namespace onnxd
