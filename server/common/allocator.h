// The program's malloc is jemalloc, which returns freed memory to the system within about a second.
// glibc's keeps it, so that the process stays as large as its busiest moment. The sanitized builds
// use their own malloc, and the engine library leaves the choice to the program that embeds it.
#pragma once

#include <cstdint>

namespace onnxd {

// The size of the process in memory. 0 in the sanitized builds, where it says little about ours.
int64_t ResidentMemory();

// Returns freed memory to the system at once.
void PurgeFreedMemory();

// From now on, a reservation that would not fit the budget beside the freed memory purges it first.
void CountFreedMemoryAgainstBudget();

// Purges if the process is close to its memory budget, so that requests seldom have to. Call it
// about ten times a second.
void PurgeIfNearBudget();

}  // namespace onnxd
