// Inputs for a model whose user has given none.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model.h"

namespace onnxd {

// `shape_flags` are the values of --shape. Other dynamic dimensions are those of ExampleShapes.
absl::StatusOr<std::vector<NamedValue>> MakeUpInputs(const Model& model,
                                                     std::span<const std::string> shape_flags = {});

}  // namespace onnxd
