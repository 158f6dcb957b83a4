#pragma once

#include "engine/runtime/plan.h"

namespace onnxd {

// Moves every value that can live in the arena from kHeap to kArena or kView, and sets the plan's
// offsets, releases and arena size. Values whose lifetimes do not overlap share memory. The
// operands of the `shared` matmuls become kPacked instead.
void LayOutArena(Plan& plan, std::span<const TokenMatMul> shared);

}  // namespace onnxd
