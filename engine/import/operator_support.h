#pragma once

#include <string_view>
#include <vector>

#include "engine/tensor/dtype.h"

namespace onnxd {

struct OperatorSupport {
  // "ai.onnx" for the default one.
  std::string_view domain;
  std::string_view name;
  // The opsets in which the supported forms appeared.
  std::vector<int> versions;
  // The types that the main input supports, in the newest of those versions.
  DTypeSet types;
  std::string_view note;
};

// The operators that have kernels, sorted by domain and name. Others that ONNX defines by a
// function body run by expanding that body.
std::vector<OperatorSupport> SupportedOperators();

}  // namespace onnxd
