#pragma once

#include <span>

#include "engine/graph/operator.h"

namespace onnxd {

// Runs a kernel, and counts the characters of its string outputs against the memory budget. Before
// it runs, this reserves the most that it may copy into its allocated outputs, which refuses a node
// that would copy one long string a billion times. Afterwards each output holds a reservation for
// what was really written.
absl::Status RunCountingStrings(const Kernel& kernel, std::span<const Value* const> inputs,
                                std::span<Value* const> outputs, std::byte* scratch,
                                const RunEnvironment& environment);

}  // namespace onnxd
