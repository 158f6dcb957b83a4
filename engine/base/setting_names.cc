#include "engine/base/setting_names.h"

namespace onnxd {

std::string_view SettingName(Setting setting) {
  switch (setting) {
    case Setting::kMemoryBudget:
      return "--memory-budget";
    case Setting::kMaxNodes:
      return "--max-nodes";
    case Setting::kMaxRank:
      return "--max-rank";
    case Setting::kMaxSubgraphDepth:
      return "--max-subgraph-depth";
    case Setting::kMaxFunctionDepth:
      return "--max-function-depth";
    case Setting::kMaxFoldingSeconds:
      return "--max-folding-seconds";
  }
  return "a limit";
}

}  // namespace onnxd
