#include "engine/base/setting_names.h"

namespace onnxd {
namespace {

std::string_view FlagOfSetting(Setting setting) {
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

std::string_view (*name_of_setting)(Setting) = FlagOfSetting;

}  // namespace

std::string_view SettingName(Setting setting) { return name_of_setting(setting); }

void RenameSettings(std::string_view (*name)(Setting)) { name_of_setting = name; }

}  // namespace onnxd
