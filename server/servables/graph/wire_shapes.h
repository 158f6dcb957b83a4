// Converts between the tensors that a config shows to clients and those that the graph has.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model.h"
#include "server/config/serving_config.h"
#include "server/servables/infer_request.h"

namespace onnxd {

// Immutable.
class WireShapes {
 public:
  // `config` must have been through FitConfigToGraph. It gains the parameter
  // "class_labels.<output>" for each ZipMap output, and "columns" if that setting is given.
  WireShapes(const Model& model, ServingConfig config);
  // For an ensemble, which has no graph.
  explicit WireShapes(ServingConfig config) : config_(std::move(config)) {}

  const ServingConfig& config() const { return config_; }

  // Checks the request against the config, and gives its inputs the graph's shapes. Returns the
  // value for RunOptions::outputs.
  absl::StatusOr<std::vector<std::string>> ShapeRequest(InferRequest& request) const;

  // Gives a run's outputs the form that the config and the request ask for.
  absl::StatusOr<std::vector<InferOutput>> ShapeOutputs(std::span<const RequestedOutput> requested,
                                                        std::vector<NamedValue> outputs,
                                                        const RunControl& control) const;

 private:
  struct ClassLabels {
    std::vector<std::string> texts;
    std::string json;
  };

  absl::Status ShapeInputs(std::span<NamedValue> inputs) const;
  absl::Status ShapeOutput(int64_t classes, const RunControl& control, InferOutput& output) const;

  ServingConfig config_;
  // The labels of each ZipMap output, by output name.
  std::map<std::string, ClassLabels> class_labels_;
};

}  // namespace onnxd
