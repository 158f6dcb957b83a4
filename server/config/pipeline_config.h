// What config.pbtxt says in ensemble_scheduling and sequence_batching.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/config/serving_config.h"
#include "server/store/findings.h"

namespace inference {
class ModelConfig;
class ModelSequenceBatching;
}  // namespace inference

namespace onnxd {

struct EnsembleStep {
  std::string model;
  // 0 is the active version, which the file calls -1.
  int64_t version = 0;
  // From the member's name for a tensor to the ensemble's.
  std::map<std::string, std::string> inputs;
  std::map<std::string, std::string> outputs;
};

struct EnsembleConfig {
  std::vector<EnsembleStep> steps;
  // How many requests may be in one step at once. 0 is unbounded.
  int64_t max_in_flight = 0;
};

// An input that the server fills from the request's parameters.
struct ControlInput {
  // In the order of Triton's numbers.
  enum class Kind : uint8_t { kStart, kReady, kEnd, kId };

  std::string name;
  Kind kind = Kind::kStart;
  DType dtype = DType::kUndefined;
  // Except for kId.
  std::array<double, 2> false_true{};
};

// An output that becomes an input of the sequence's next request.
struct StateConfig {
  std::string input;
  std::string output;
  DType dtype = DType::kUndefined;
  // Both are without the batch axis. The first state has no dynamic dimension.
  Shape dims;
  Shape initial_dims;
  // Relative to the config's folder. If it is empty, the first state is zeros.
  std::string initial_file;
};

struct SequenceConfig {
  std::chrono::microseconds idle_limit{0};
  std::vector<ControlInput> controls;
  std::vector<StateConfig> states;
  // How the requests of different sequences are merged.
  DynamicBatching batching;
  // The section as clients are shown it.
  std::shared_ptr<const inference::ModelSequenceBatching> message;
};

// Sets `config.ensemble` or `config.sequence`, if `message` has that section.
void ReadPipelineConfig(const inference::ModelConfig& message, ServingConfig& config,
                        FileFindings& findings);
// The reverse, for the ModelConfig call.
void DescribePipeline(const ServingConfig& config, inference::ModelConfig& out);

}  // namespace onnxd
