#pragma once

#include <cstdint>
#include <string_view>

namespace onnxd {

// The limits that a refusal may name: the memory budget, and those of ModelLimits.
enum class Setting : uint8_t {
  kMemoryBudget,
  kMaxNodes,
  kMaxRank,
  kMaxSubgraphDepth,
  kMaxFunctionDepth,
  kMaxFoldingSeconds,
};

// What the engine's messages call a limit: the server's flag that sets it, such as "--max-rank".
std::string_view SettingName(Setting setting);

// For a program that has no such flags. Call it before anything else of the engine.
void RenameSettings(std::string_view (*name)(Setting));

}  // namespace onnxd
