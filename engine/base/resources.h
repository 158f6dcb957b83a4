// The CPUs and memory available to this process. In a container these are the cgroup's limits, not
// the machine's.
#pragma once

#include <cstdint>
#include <string>

namespace onnxd {

// The affinity mask's CPUs, or the CPU quota of cgroup v1 or v2 (rounded up) if that is lower.
// `root` stands for "/", so that tests can supply /proc/self/cgroup and /sys/fs/cgroup.
int AvailableCpus(const std::string& root = "/");

// Physical memory in bytes, or the limit of cgroup v1 or v2 (memory.max or memory.high) if lower.
int64_t AvailableMemory(const std::string& root = "/");

}  // namespace onnxd
