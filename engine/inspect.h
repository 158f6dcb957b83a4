// The engine's tools for looking into a model file and mending it.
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

}  // namespace onnxd
