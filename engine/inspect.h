// Tools for inspecting and repairing a model file.
#pragma once

#include "engine/import/constant_list.h"
#include "engine/import/operator_support.h"
#include "engine/model.h"

namespace onnxd {

struct RepairResult {
  // The model's own report. Each warning's advice says what was changed.
  Report report;
  // The serialized model with those repairs made, and nothing else changed; empty if it is
  // rejected. It names the same external-data files.
  std::string bytes;
};

RepairResult Repair(const std::string& path, const ModelLimits& limits = {});

// The same values in a type that NumPy and the protocols have: float32 for bfloat16 and the 8- and
// 4-bit floats, and int8 or uint8 for the narrow integers. Any other tensor is returned as it is.
absl::StatusOr<Tensor> InCommonType(const Tensor& tensor);

}  // namespace onnxd
