#include "engine/inspect.h"

#include "engine/import/importer.h"

namespace onnxd {

RepairResult Repair(const std::string& path, const ModelLimits& limits) {
  RepairResult result;
  result.report = Import({.path = path}, {.limits = limits, .repaired = &result.bytes}).report;
  return result;
}

}  // namespace onnxd
