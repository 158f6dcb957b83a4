#include "engine/base/resources.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string_view>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_split.h"

namespace onnxd {
namespace {

namespace fs = std::filesystem;

// The process's cgroup and all its ancestors, since the tightest limit applies. A container may
// see its own group at the top of the mount, whatever /proc says, so missing folders are harmless.
std::vector<fs::path> CgroupFolders(const fs::path& root, std::string_view v1_controller) {
  std::vector<fs::path> folders;
  std::ifstream membership(root / "proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    fs::path folder = root / "sys/fs/cgroup";
    if (!fields[1].empty()) {
      if (!absl::c_linear_search(absl::StrSplit(fields[1], ','), v1_controller)) continue;
      folder /= v1_controller;
    }
    folders.push_back(folder);
    for (const fs::path& part : fs::path(fields[2]).relative_path()) {
      folders.push_back(folder /= part);
    }
  }
  return folders;
}

// Zero for "max", for a missing file and for a missing field.
int64_t ReadNumber(const fs::path& file, int field = 0) {
  std::ifstream stream(file);
  int64_t number = 0;
  for (int i = 0; i <= field; ++i) {
    if (!(stream >> number)) return 0;
  }
  return number;
}

}  // namespace

int AvailableCpus(const std::string& root) {
  cpu_set_t mask;
  int64_t cpus = sched_getaffinity(0, sizeof(mask), &mask) == 0 ? CPU_COUNT(&mask)
                                                                : sysconf(_SC_NPROCESSORS_ONLN);
  const auto cap = [&cpus](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota - 1) / period + 1);
  };
  for (const fs::path& folder : CgroupFolders(root, "cpu")) {
    cap(ReadNumber(folder / "cpu.max"), ReadNumber(folder / "cpu.max", 1));
    cap(ReadNumber(folder / "cpu.cfs_quota_us"), ReadNumber(folder / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<int64_t>(cpus, 1));
}

int64_t AvailableMemory(const std::string& root) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& folder : CgroupFolders(root, "memory")) {
    // Past memory.high the kernel throttles the process, which is an outage too.
    for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (const int64_t limit = ReadNumber(folder / file); limit > 0) {
        bytes = std::min(bytes, limit);
      }
    }
  }
  return bytes;
}

}  // namespace onnxd
