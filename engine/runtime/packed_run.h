// Runs requests of different lengths together, without padding.
//
// Each request follows the plan for its own shapes, so no node but a TokenMatMul ever sees two
// requests. All stop at each of those, which then runs once on their rows laid end to end. The
// values that such matmuls read and write are placed side by side in one arena, so that joining
// them takes no copy.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/runtime/executor.h"

namespace onnxd {

struct PackedRequest {
  // In the order of the graph's inputs.
  absl::InlinedVector<Value, 4> inputs;
  // See TokenCount.
  int64_t tokens = 1;
};

// The first of `requests` and as many after it as fit the token budget of `workers` threads.
std::span<PackedRequest> NextGroup(std::span<PackedRequest> requests, int workers);

// Returns what Program::Lease::Run would for each request, and takes the values out of their
// inputs. `wanted` and `profile` are as for a lease.
absl::StatusOr<std::vector<std::vector<Value>>> RunPacked(const Program& program,
                                                          std::span<PackedRequest> requests,
                                                          std::span<const bool> wanted,
                                                          const RunEnvironment& environment,
                                                          Profile* profile);

}  // namespace onnxd
