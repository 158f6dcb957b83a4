// How a model is served: what its config.pbtxt says, completed from the graph.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/tensor/dtype.h"
#include "engine/tensor/shape.h"
#include "server/config/task_settings.h"

namespace onnxd {

struct EnsembleConfig;
struct SequenceConfig;

struct TensorConfig {
  std::string name;
  DType dtype = DType::kUndefined;
  // The shape on the wire, without the batch axis if max_batch_size is above 0. -1 is dynamic.
  // It is {-1} if `any_rank`: neither the graph nor the config gives a shape.
  Shape dims;
  bool any_rank = false;
  // The graph's shape, again without the batch axis, where that differs from `dims`. Both have as
  // many dynamic dimensions, which correspond in order.
  std::optional<Shape> reshape;

  // Inputs only. `format` is a number of Triton's ModelInput.Format; it changes nothing.
  bool optional = false;
  int format = 0;

  // Outputs only. Label i names class i.
  std::string label_filename;
  std::vector<std::string> labels;
};

struct VersionPolicy {
  enum class Kind : uint8_t { kLatest, kAll, kSpecific };

  Kind kind = Kind::kLatest;
  int64_t latest_count = 1;
  std::vector<int64_t> versions;
};

// In every field, zero means "not set".
struct DynamicBatching {
  std::vector<int> preferred_batch_sizes;
  int64_t max_queue_delay_microseconds = 0;
  int64_t priority_levels = 0;
  int64_t default_priority_level = 0;
  int64_t default_timeout_microseconds = 0;
  int64_t max_queue_size = 0;
};

struct ServingConfig {
  // False if there is no config.pbtxt, and no default stands in for one. Tensors then keep the
  // graph's shapes.
  bool from_file = false;
  int max_batch_size = 0;
  // The inputs and outputs that clients see. In a loaded version both lists are complete and agree
  // with the graph. Overridable initializers are there only if the file lists them, and a file that
  // lists outputs hides the others.
  std::vector<TensorConfig> inputs;
  std::vector<TensorConfig> outputs;
  VersionPolicy version_policy;
  std::optional<DynamicBatching> dynamic_batching;
  std::string default_model_filename;
  // Free-form parameters, passed through to clients. They do not affect how the model runs.
  std::map<std::string, std::string> parameters;
  // Whether the model asks for the server's response cache.
  bool response_cache = false;
  // Triton's name for several responses to a request. Only a generator may have it.
  bool decoupled = false;
  // From onnxd.json.
  TaskSettings settings;
  // At most one is set. See pipeline_config.h.
  std::shared_ptr<const EnsembleConfig> ensemble;
  std::shared_ptr<const SequenceConfig> sequence;
};

// Server-wide defaults for the settings that a config omits. See triton_defaults.h.
struct ConfigDefaults {
  bool triton_defaults = false;
  // Triton's default-max-batch-size, or -1 if it is not set. Setting it also turns the defaults on.
  int64_t default_max_batch_size = -1;

  bool enabled() const { return triton_defaults || default_max_batch_size >= 0; }
};

}  // namespace onnxd
