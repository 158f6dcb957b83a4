// Chooses the model that answers a task route.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/lifecycle/model_version.h"

namespace onnxd {

class Api;

// The tasks that a route can serve.
struct TaskNeed {
  bool (*fits)(TaskKind kind);
  // For messages: "an embedding model".
  std::string_view description;
};

// The model called `name`. With no name it is `default_model` if that fits, or else the only model
// that does. An unknown name is NOT_FOUND, and a model with another task INVALID_ARGUMENT. The
// message lists the models that fit. An empty `version` is the active one.
absl::StatusOr<ModelVersionPtr> ChooseModel(Api& api, std::string_view name,
                                            std::string_view version,
                                            std::string_view default_model, const TaskNeed& need);

// INVALID_ARGUMENT unless the version has a task that fits.
absl::Status CheckFits(const ModelVersion& model, const TaskNeed& need);

// A model's task is known only once it has been loaded. This loads the models that have a task's
// files and have never been loaded, until ChooseModel can choose with no name, and then calls
// `then`.
void DescribeChoices(Api& api, const std::string& default_model, const TaskNeed& need,
                     const RunControl& control, std::function<void(const absl::Status&)> then);

}  // namespace onnxd
