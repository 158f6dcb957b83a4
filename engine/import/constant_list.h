#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/base/limits.h"
#include "engine/graph/finding.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

struct StoredConstant {
  // The initializer's name, the Constant node's output, or "<node>.<attribute>". Names are bytes,
  // and may repeat across subgraphs.
  std::string name;
  std::string place;
  std::string path;
  // Where the values are stored: "raw_data", "float_data", "external_data", "sparse",
  // "value_ints"...
  std::string field;
  // Null if the constant cannot be decoded; `findings` then has an error.
  Tensor tensor;
  std::vector<Finding> findings;
};

// Decodes every constant of the model, wherever it is stored and whatever else is wrong with the
// model, one at a time. Returns the findings that keep the file from being read at all.
std::vector<Finding> ForEachConstant(const std::string& path, const ModelLimits& limits,
                                     absl::FunctionRef<void(const StoredConstant&)> visit);

}  // namespace onnxd
