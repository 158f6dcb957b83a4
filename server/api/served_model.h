#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/inference.h"
#include "server/lifecycle/model_version.h"
#include "server/servables/graph/job.h"
#include "server/servables/graph/model_queue.h"

namespace onnxd {

// What the API keeps with each loaded version, as its attachment.
struct ServedModel {
  struct ClassLabels {
    std::vector<std::string> texts;
    std::string json;
  };

  ServedModel(const ModelVersion& version, const SchedulerOptions& options);

  static const ServedModel& Of(const ModelVersion& version) {
    return *static_cast<const ServedModel*>(version.attachment.get());
  }

  std::shared_ptr<ModelQueue> queue;
  // By the name of each ZipMap output.
  std::map<std::string, ClassLabels> class_labels;
};

// Checks a request against the model and its config, and moves its inputs, in the graph's shapes,
// into a job that lacks only its callback.
absl::StatusOr<Job> MakeJob(const ModelVersion& version, InferRequest& request);

// Gives the job's outputs the form that the config and the request ask for.
absl::StatusOr<std::vector<InferOutput>> ShapeOutputs(const ModelVersion& version,
                                                      std::span<const RequestedOutput> requested,
                                                      std::vector<NamedValue> outputs);

}  // namespace onnxd
